// The playground's request, written as programs. A clip is read from a file, and the key from the environment.

const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function curl({ baseUrl, fields, clipName, needsKey }) {
  const json = JSON.stringify(fields, null, 2);
  const lines = [`curl ${shellQuoted(`${baseUrl}/audio/speech`)}`, "--fail -o speech.mp3"];
  if (needsKey) lines.push('-H "Authorization: Bearer $VOXPOOL_API_KEY"');
  lines.push("-H 'Content-Type: application/json'", `-d ${clipName ? "@-" : shellQuoted(json)}`);
  const command = lines.join(" \\\n  ");
  if (!clipName) return command;
  // Piped, because a clip is too long for an argument.
  const start = shellQuoted(`${json.slice(0, -2)},\n  "ref_audio": "`);
  return `{ printf %s ${start}; base64 < ${shellQuoted(clipName)} | tr -d '\\n'; echo '"}'; } |\n${command}`;
}

export function python({ baseUrl, fields, clipName, needsKey }) {
  const { seed, ref_text, ...standard } = fields;
  const extra = Object.entries({ seed, ref_text })
    .filter(([, value]) => value !== undefined)
    .map(([name, value]) => `"${name}": ${JSON.stringify(value)}`);
  if (clipName) extra.push(`"ref_audio": base64.b64encode(open(${JSON.stringify(clipName)}, "rb").read()).decode()`);
  const key = needsKey ? 'os.environ["VOXPOOL_API_KEY"]' : '"unused"';
  return [
    ...(clipName ? ["import base64"] : []),
    ...(needsKey ? ["import os"] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${JSON.stringify(baseUrl)}, api_key=${key})`,
    "with client.audio.speech.with_streaming_response.create(",
    ...Object.entries(standard).map(([name, value]) => `    ${name}=${JSON.stringify(value)},`),
    ...(extra.length ? [`    extra_body={${extra.join(", ")}},`] : []),
    ") as response:",
    '    response.stream_to_file("speech.mp3")',
  ].join("\n");
}
