import contextlib

import msgspec
from hypothesis import given, settings
from hypothesis import strategies as st

from voxpool import CheckpointError, WorkerDiedError, protocol
from voxpool.request import SequenceRequest

ints, floats = st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False)
requests = st.builds(SequenceRequest, st.lists(ints), ints, ints, floats, floats, st.binary(), st.binary(), floats)
commands = st.one_of(
    st.builds(protocol.Submit, ints, requests, ints, st.none() | ints, st.binary()),
    st.builds(protocol.Credit, ints, ints),
    st.builds(protocol.Cancel, ints),
    st.builds(protocol.EncodeAudio, ints, st.binary()),
    st.builds(protocol.LoadAdapter, ints, ints, st.text(), st.binary(), st.none() | floats),
    st.builds(protocol.DropAdapter, ints),
)
reports = st.builds(protocol.ErrorReport, st.text(), st.text())
events = st.one_of(
    st.builds(protocol.Starting, st.text()),
    st.builds(protocol.Crashed, reports),
    st.builds(protocol.Reply, ints, st.binary() | reports),
    st.builds(protocol.Step, st.builds(protocol.Load, ints), st.lists(ints), st.just(["more"]), st.lists(st.binary())),
)
seeded = settings(max_examples=200, derandomize=True, deadline=None)


@seeded
@given(commands, events)
def test_messages_survive_the_wire(command, event):
    assert protocol.decode_command(protocol.encode(command)) == command
    assert protocol.decode_event(protocol.encode(event)) == event


@seeded
@given(commands, st.integers(0, 200), st.binary(max_size=3))
def test_a_damaged_message_is_a_command_or_a_decoding_error(command, at, junk):
    wire = protocol.encode(command)
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
        assert isinstance(protocol.decode_command(wire[:at] + junk + wire[at + 1 :]), protocol.Command)


def test_errors_keep_their_kind_and_cause():
    def carried(error):
        return protocol.decode_event(protocol.encode(protocol.Crashed(protocol.ErrorReport.of(error)))).report.error()

    known, unknown = carried(CheckpointError("a file named \udcff")), carried(MemoryError("CUDA out of memory"))
    assert isinstance(known, CheckpointError) and str(known).startswith("a file named")
    assert isinstance(unknown, WorkerDiedError) and str(unknown) == "MemoryError: CUDA out of memory"
