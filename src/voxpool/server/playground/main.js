// The page's behaviour. URLs are relative, so that it works under any prefix. Text is only ever set as text.

import { Player } from "./player.js";
import * as snippets from "./snippets.js";

const MAX_RECORDING_MS = 30_000;
const $ = (id) => document.getElementById(id);
const player = new Player($("waveform"));
let key = "";
let model = null; // its id and sample rate, once the server is ready
let clip = null; // a File that takes the place of the chosen voice
let request = null; // the AbortController of the speech that is arriving
let recorder = null;

async function call(path, options = {}) {
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) $("key-form").hidden = false;
  const body = await response.json().catch(() => ({}));
  const message = body.error?.message ?? body.detail ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

const getJson = async (path) => (await call(path)).json();

// Wraps an event handler so that its failure is shown.
const reporting = (action) => async (event) => {
  event.preventDefault();
  $("error").hidden = true;
  try {
    await action();
  } catch (error) {
    $("error").textContent = error.message;
    $("error").hidden = false;
  }
  render();
};

async function connect() {
  try {
    const [info, models] = await Promise.all([getJson("info"), getJson("v1/models"), listVoices("default")]);
    model = { id: models.data[0].id, rate: info.model.sample_rate };
    const devices = info.workers.map((worker) => worker.device).join(", ");
    $("server").textContent = `${model.id} · ${model.rate / 1000} kHz · ${devices}`;
    $("server").className = "ready";
    $("key-form").hidden = true;
  } catch (error) {
    const refused = key ? "That key was refused" : "Waiting for a key";
    $("server").textContent = error.status === 401 ? refused : error.message;
    $("docs").hidden ||= error.status === 401; // a link cannot carry the key
    if (error.status !== 401) setTimeout(connect, 1000);
  }
  render();
}

async function listVoices(chosen) {
  const { voices } = await getJson("v1/audio/voices");
  $("voice").replaceChildren(...voices.map(({ id, name }) => new Option(name, id, false, id === chosen)));
}

function fields() {
  const speed = $("speed").valueAsNumber;
  return {
    model: model?.id ?? "voxcpm",
    input: $("text").value,
    voice: $("voice").value || "default",
    ...($("instructions").value.trim() && { instructions: $("instructions").value.trim() }),
    ...(speed !== 1 && { speed }),
    ...($("seed").value && { seed: $("seed").valueAsNumber }),
    ...(clip && $("transcript").value.trim() && { ref_text: $("transcript").value.trim() }),
  };
}

function render() {
  $("speak").disabled = !model;
  $("stop").disabled = !request && !player.playing;
  $("replay").disabled = $("download").disabled = Boolean(request) || !player.seconds;
  $("voice").disabled = Boolean(clip);
  $("clip").hidden = !clip;
  $("record").textContent = recorder ? "Finish" : "Record";
  $("record").classList.toggle("recording", Boolean(recorder));
  $("speed-value").value = `${$("speed").valueAsNumber.toFixed(2)}×`;
  $("snippet").textContent = snippets[$("languages").querySelector(":checked").value]({
    baseUrl: new URL("v1", location.href).href,
    fields: fields(),
    clipName: clip?.name,
    needsKey: Boolean(key),
  });
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}

async function speak() {
  request?.abort();
  const mine = (request = new AbortController());
  player.reset(model.rate);
  for (const id of ["first-audio", "length", "rate"]) $(id).textContent = "–";
  $("state").textContent = "Waiting… A voice's first use takes longer.";
  render();
  try {
    const seed = await receiveSpeech(mine.signal);
    $("state").textContent = `Done. Seed ${seed}.`;
  } catch (error) {
    if (mine.signal.aborted) return;
    $("state").textContent = player.seconds ? "Cut short: this is not the whole text." : "Nothing was spoken.";
    throw error;
  } finally {
    if (request === mine) request = null;
  }
}

async function receiveSpeech(signal) {
  const body = { ...fields(), response_format: "pcm", sample_rate: model.rate };
  if (clip) body.ref_audio = await dataUrl(clip);
  const began = performance.now();
  const headers = { "Content-Type": "application/json" };
  const response = await call("v1/audio/speech", { method: "POST", headers, body: JSON.stringify(body), signal });
  const reader = response.body.getReader();
  for (let piece; !(piece = await reader.read()).done; ) {
    signal.throwIfAborted();
    const elapsed = performance.now() - began;
    if (!player.seconds) {
      $("first-audio").textContent = `${Math.round(elapsed)} ms`;
      $("state").textContent = "Streaming…";
    }
    player.push(piece.value);
    $("length").textContent = `${player.seconds.toFixed(1)} s`;
    $("rate").textContent = `${((1000 * player.seconds) / elapsed).toFixed(1)}×`;
  }
  return response.headers.get("X-Seed");
}

function stop() {
  if (request) $("state").textContent = "Stopped.";
  request?.abort();
  request = null;
  player.stop();
}

function useClip(file) {
  clip = file;
  URL.revokeObjectURL($("clip-preview").src);
  $("clip-preview").pause();
  if (file) $("clip-preview").src = URL.createObjectURL(file);
  $("transcript").value = $("file").value = "";
  render();
}

async function toggleRecording() {
  if (recorder) return recorder.stop();
  if (!navigator.mediaDevices) throw new Error("Browsers record only on localhost or over HTTPS. Upload a clip.");
  const microphone = await navigator.mediaDevices.getUserMedia({ audio: true });
  recorder = new MediaRecorder(microphone);
  const limit = setTimeout(() => recorder.stop(), MAX_RECORDING_MS);
  recorder.ondataavailable = ({ data }) => {
    clearTimeout(limit);
    for (const track of microphone.getTracks()) track.stop();
    recorder = null;
    useClip(new File([data], `recording.${data.type.match(/\/(\w+)/)?.[1] ?? "webm"}`, { type: data.type }));
  };
  recorder.start();
}

async function saveVoice() {
  const form = new FormData();
  form.set("name", $("voice-name").value.trim() || $("voice-name").placeholder);
  form.set("audio_sample", clip);
  form.set("ref_text", $("transcript").value.trim());
  const { id } = await (await call("v1/audio/voices", { method: "POST", body: form })).json();
  await listVoices(id);
  useClip(null);
}

function download() {
  const link = Object.assign(document.createElement("a"), { download: "speech.wav" });
  link.href = URL.createObjectURL(player.wav());
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

async function copySnippet() {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText($("snippet").textContent);
  } else {
    getSelection().selectAllChildren($("snippet")); // pages served over plain HTTP have no clipboard API
    document.execCommand("copy");
  }
  $("copy").textContent = "Copied";
  setTimeout(() => ($("copy").textContent = "Copy"), 1500);
}

const buttons = {
  stop,
  download,
  upload: () => $("file").click(),
  record: toggleRecording,
  discard: () => useClip(null),
  save: saveVoice,
  replay: () => player.replay(),
  copy: copySnippet,
};
for (const [id, action] of Object.entries(buttons)) $(id).onclick = reporting(action);
$("composer").onsubmit = reporting(speak);
$("key-form").onsubmit = reporting(() => {
  key = $("key").value.trim();
  return connect();
});
$("file").onchange = () => $("file").files.length && useClip($("file").files[0]);
$("text").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("speak").click();
};
document.addEventListener("input", render);
player.onidle = render;
render();
connect();
