"""The recording opens up to any tear, and around any damage."""

import shutil
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuwatch
from gpuwatch.recording.writer import frame
from support.lab import Lab
from support.replay import replay

SAMPLES = Path(__file__).parents[2] / "reports/samples"
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)
SCRIPT = """
from gpuwatch.capture import session
net = nn.DataParallel(mlp()).cuda(); optimizer = sgd(net)
for rows in DataLoader(torch.rand(96, 8), 8):
    learn(optimizer, net.module(rows.cuda()))
    time.sleep(0.1)
    session.current.recorder.flush()
"""


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    run = Lab(tmp_path_factory.mktemp("whole")).run(SCRIPT)
    return next(run.path.rglob("*.gpuwatch")).read_bytes()


@pytest.fixture(scope="module")
def open_bytes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("altered")

    def load(data):
        (folder / "script.gpuwatch").write_bytes(data)
        return gpuwatch.load(folder)

    return load


def batch_ends(data):
    ends = [data.index(b"\n") + 1]
    while ends[-1] < len(data):
        ends.append(ends[-1] + 12 + int.from_bytes(data[ends[-1] : ends[-1] + 4], "little"))
    return ends[1:]


@SEEDED
@given(where=st.floats(0, 1), zeros=st.sampled_from([0, 4096]))
def test_a_recording_torn_anywhere_opens_up_to_the_tear(whole, open_bytes, where, zeros):
    ends = batch_ends(whole)
    tear = ends[0] + int(where * (len(whole) - ends[0]))
    torn = open_bytes(whole[:tear] + bytes(zeros)).diagnosis
    # Zeros that happen to be the missing bytes complete a batch.
    intact = max(end for end in ends if whole[:end] == (whole[:tear] + bytes(zeros))[:end])
    expected = open_bytes(whole[:intact]).diagnosis
    assert (torn.devices, torn.findings, torn.seconds) == (expected.devices, expected.findings, expected.seconds)
    assert not [note for note in torn.notes if "bug" in note]


def test_a_tear_before_the_first_batch_leaves_no_recording(whole, open_bytes):
    for tear in range(0, batch_ends(whole)[0], 7):
        with pytest.raises(gpuwatch.GpuwatchError, match="holds no recording"):
            open_bytes(whole[:tear])


@SEEDED
@given(where=st.floats(0, 0.999), bit=st.integers(0, 7))
def test_a_flipped_bit_costs_one_batch_and_is_named(whole, open_bytes, where, bit):
    ends, data, sound = batch_ends(whole), bytearray(whole), open_bytes(whole)
    position = ends[0] + int(where * (len(whole) - ends[0]))
    data[position] ^= 1 << bit
    lines = dict(zip(*(sound.tables["probes"][column] for column in ("time", "location")), strict=True))
    run = open_bytes(data)
    samples, diagnosis = run.tables["probes"].dropna(subset="location"), run.diagnosis
    assert any("damaged" in note and "skipped" in note for note in diagnosis.notes)
    assert "bug" not in str(diagnosis.unjudged)
    assert len(run.tables["probes"]) > 0.7 * len(lines)
    assert [lines[time] for time in samples["time"]] == list(samples["location"])  # no line has moved to another stack
    assert [each.id for each in diagnosis.findings] == ["wrapper-bypassed"] or diagnosis.unjudged


@pytest.mark.parametrize("sample", ["bypassed-wrapper", "straggler"])
@pytest.mark.parametrize("where", [0.001, 0.01, 0.3, 0.999])
def test_a_flipped_bit_in_any_file_of_format_1(tmp_path, sample, where):
    for number in range(2):
        run = Path(shutil.copytree(SAMPLES / sample, tmp_path / str(number)))
        file = sorted(run.rglob("*.gpuwatch"))[number]
        data = bytearray(file.read_bytes())
        data[int(where * len(data))] ^= 4
        file.write_bytes(data)
        diagnosis = gpuwatch.load(run).diagnosis
        assert "bug" not in str(diagnosis.unjudged)
        assert {each.id for each in diagnosis.findings} <= {
            each.id for each in gpuwatch.load(SAMPLES / sample).findings
        }


def test_a_short_run_that_loses_its_only_batch_of_facts_is_not_called_idle(lab):
    run = lab.run("mlp().cuda()(torch.rand(8).cuda())")
    file = next(run.path.rglob("*.gpuwatch"))
    file.write_bytes(file.read_bytes()[:-20] + b"x" * 20)
    assert (bool(run.diagnosis.unjudged), "no work" in run.diagnosis.headline) == (True, False)


def test_a_side_file_from_macos_and_a_file_that_is_no_recording(whole, tmp_path):
    for name, data in {"script-1.gpuwatch": whole, "._script-1.gpuwatch": b"\0\5\x16\7" + bytes(200)}.items():
        (tmp_path / name).write_bytes(data)
    notes = gpuwatch.load(tmp_path).diagnosis.notes
    (tmp_path / "notes.gpuwatch").write_text("what we tried today\n" * 20)
    diagnosis = gpuwatch.load(tmp_path).diagnosis
    assert [note for note in diagnosis.notes if note not in notes] == [
        "notes.gpuwatch could not be read, and was skipped."
    ]
    assert (diagnosis.findings[0].id, len(notes)) == ("wrapper-bypassed", 1)


def test_a_newer_format_is_refused(whole, open_bytes):
    with pytest.raises(gpuwatch.GpuwatchError, match=r"format 3 .* upgrade"):
        open_bytes(whole.replace(b"recording 2\n", b"recording 3\n"))


def test_unknown_kinds_of_fact_and_table_are_skipped(whole, open_bytes):
    start, end = batch_ends(whole)[1:3]
    time, facts, tables, *rest = msgspec.msgpack.decode(whole[start + 12 : end])
    newer = [time, [{"type": "FromTheFuture", "id": 1}, *facts], tables | {"future": b"123"}, *rest, "more"]
    altered = open_bytes(whole[:start] + frame(msgspec.msgpack.encode(newer)) + whole[end:]).diagnosis
    assert altered == open_bytes(whole).diagnosis


def test_a_sound_batch_that_makes_no_sense_is_skipped(whole, open_bytes):
    unknown_stack = b"\x93\x01\x90\x81\xa6probes\xc4\x15" + bytes(8) + (10**9).to_bytes(4, "little") + bytes(9)
    for payload in (b"\x93\x01\x91\x01\x80", unknown_stack):
        assert open_bytes(whole + frame(payload)).findings[0].id == "wrapper-bypassed"


def test_a_report_shows_the_source_as_it_was_and_reads_no_file(lab):
    run = lab.run(SCRIPT)
    run.script.write_text("CHANGED\n" * 50)
    assert any("net.module(" in text for _, text in run.diagnosis.findings[0].location.excerpt)


def test_two_runs_in_one_folder_are_refused(tmp_path):
    for name in ("slow_dataset", "tiny_kernels"):
        replay(name, tmp_path / name)
    with pytest.raises(gpuwatch.GpuwatchError, match="2 different runs"):
        gpuwatch.load(tmp_path)
