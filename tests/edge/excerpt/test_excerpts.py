"""Creates and verifies excerpts through the real command line and the Python API."""

import json
import math
import random
import shutil
import wave
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
import soundfile

from edge import api
from edge.audio.timeline import Gap
from edge.bundle.commitment import Frames, create_opening
from edge.bundle.crypto import compute_fingerprint, format_signer
from edge.bundle.reader import BundleReader
from edge.bundle.records import AUDIO_SLOTS_PER_BLOCK, Exposure, FallbackRecord, decode_payload
from edge.excerpt.container import build_header
from tests import independent_excerpt_reader
from tests.support import excerpts
from tests.support.containers import flip_bit
from tests.support.device import PASSPHRASE, load_speech, run_cli, run_cli_json
from tests.support.faults import make_frame_corrupter, read_file_key, record_samples
from tests.support.shared import build_once

GOLDEN = Path(__file__).parents[2] / "golden"
SAMPLE_RATE, HOP, FRAME_RATE = 16000, 320, 50
# The recording ends within a frame.
RECORDING_SECONDS = 12.01
DROPOUT_SAMPLES = slice(10 * SAMPLE_RATE + 100, 10 * SAMPLE_RATE + 1000)


def create_excerpt(device, bundle_path, start, end, output_path, *options, **run_options):
    arguments = [bundle_path, "--psf", device.key_path, "--start", start, "--end", end]
    return run_cli_json("excerpt", *arguments, "-o", output_path, *options, **run_options)


def run_verify(*arguments, **options):
    """Run `verify` as a recipient, who has no passphrase."""
    return run_cli("verify", *arguments, env={"LMIC_PASSPHRASE": None}, **options)


def verify_all(files, output_directory, *options, expected_exit_code):
    """Verify `files` (name to bytes) in one command, and return the JSON rows by name."""
    paths = [output_directory / f"{name}.wav" for name in files]
    for path, data in zip(paths, files.values(), strict=True):
        path.write_bytes(data)
    process = run_verify(*paths, *options, "--json", expected_exit_code=expected_exit_code)
    return dict(zip(files, json.loads(process.stdout)["excerpts"], strict=True))


def open_records(device, bundle_path):
    """Return the bundle's salt key, and the offset and the payload of each of its records."""
    with BundleReader(bundle_path) as reader:
        decryptor = reader.create_decryptor(read_file_key(bundle_path, device.key))
        records = [(offset, decode_payload(data)) for offset, data in decryptor.iter_payloads()]
        return decryptor.salt_key, records


def encode_audio(recorder, samples):
    return recorder.codec.quantize_latents(recorder.codec.create_encoder().process_all(samples))


@pytest.fixture(scope="session")
def recording(device, tmp_path_factory):
    """A recording of several blocks with one dropout, and its excerpt from 1 s to 9 s."""

    def build_recording(directory):
        recorder, samples = device.create_recorder()[0], load_speech(RECORDING_SECONDS)
        samples[DROPOUT_SAMPLES] = 0
        blocks = [
            samples[: DROPOUT_SAMPLES.start],
            Gap(0, SAMPLE_RATE, samples[DROPOUT_SAMPLES]),
            samples[DROPOUT_SAMPLES.stop :],
        ]
        encoder_queue = recorder.start_encoding(blocks, is_live=True, source="microphone")
        path = recorder.store_bundle(encoder_queue, directory / "a.lmic").path
        (signer_path := directory / "device.pub").write_text(format_signer(device.key.signer))
        create_excerpt(device, path, 1, 9, directory / "quote.wav")
        return SimpleNamespace(
            path=path,
            signer_path=signer_path,
            excerpt_path=directory / "quote.wav",
            codes=encode_audio(recorder, samples),
            frames_per_slot=recorder.mode.frames_per_slot,
        )

    return build_once(tmp_path_factory, "excerpt-recording", build_recording)


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "quote.wav"


def assert_discloses(path, codes, start_frame, end_frame):
    """Check with the independent verifier that `path` proves exactly those frames of `codes`."""
    excerpt = independent_excerpt_reader.parse_excerpt(path.read_bytes())
    independent_excerpt_reader.check_samples(excerpt)
    assert excerpt.first_frame == start_frame
    np.testing.assert_array_equal(excerpt.codes, codes[start_frame:end_frame])


def test_excerpt_verifies_without_key(device, recording):
    arguments = [recording.excerpt_path, "--signer", recording.signer_path]
    report = json.loads(run_verify(*arguments, "--json").stdout)
    metadata = api.describe(recording.path, device.key)
    expected = {name: metadata[name] for name in ("device", "id", "started", "codec")}
    expected |= {"verdict": "complete", "source": "microphone", "simulated": True, "gap_spans": []}
    expected |= {"start_seconds": 1, "end_seconds": 9, "signer_pinned": True, "rounded_samples": 0}
    assert report.items() >= expected.items()
    text = run_verify(*arguments).stdout
    for phrase in "Proved:", "1.00-9.00 s", "its microphone", "simulated", "Not proved:":
        assert phrase in text
    assert recording.excerpt_path.stat().st_mode & 0o777 == 0o600
    assert_discloses(recording.excerpt_path, recording.codes, 50, 450)


def test_signer_is_checked_or_reported_as_unchecked(device, recording, tmp_path):
    text = run_verify(recording.excerpt_path).stdout
    assert "signer not checked" in text and "Anyone can" in text and "Proved:" not in text
    (other_path := tmp_path / "other.pub").write_text(
        format_signer(excerpts.SIGNING_KEY.public_key)
    )
    process = run_verify(recording.excerpt_path, "--signer", other_path, expected_exit_code=5)
    assert compute_fingerprint(device.key.signer) in process.stderr and not process.stdout
    assert run_cli_json("verify", recording.excerpt_path, "--psf", device.key_path)["signer_pinned"]
    other_key_path = GOLDEN / "v1" / "key.npz"
    run_cli("verify", recording.excerpt_path, "--psf", other_key_path, expected_exit_code=5)
    run_verify(recording.excerpt_path, recording.path, expected_exit_code=2)


@pytest.mark.parametrize(("source", "phrase"), [("file", "from a file"), ("array", "as an array")])
def test_imported_audio_is_reported(device, tmp_path, output_path, source, phrase):
    bundle_path, home = tmp_path / "a.lmic", device.copy_state(tmp_path).state_directory
    if source == "file":
        soundfile.write(tmp_path / "input.wav", load_speech(0.5), SAMPLE_RATE)
        run_cli("record", "--input", tmp_path / "input.wav", "-o", bundle_path, "--home", home)
    else:
        api.record_array(load_speech(0.5), SAMPLE_RATE, bundle_path, home=home)
    assert create_excerpt(device, bundle_path, 0, 0.5, output_path)["source"] == source
    text = run_verify(output_path).stdout
    assert "NOT come from the microphone" in text and phrase in text


def test_audio_libraries_read_excerpt_that_matches_playback(device, recording, tmp_path):
    path = str(recording.excerpt_path)
    samples, sample_rate = soundfile.read(path, dtype="int16")
    assert (samples.shape, sample_rate) == ((8 * SAMPLE_RATE,), SAMPLE_RATE)
    with wave.open(path) as file:
        assert file.readframes(10**9) == samples.tobytes()
    with av.open(path) as container:
        decoded = [frame.to_ndarray()[0] for frame in container.decode(audio=0)]
    np.testing.assert_array_equal(np.concatenate(decoded), samples)
    api.play(recording.path, device.key, tmp_path / "played.wav", start=1, end=9)
    played, edge = soundfile.read(tmp_path / "played.wav", dtype="int16")[0], 16 * HOP
    assert np.abs(played.astype(int) - samples)[edge:-edge].max() <= 1


def test_every_forgery_is_refused(device, recording, tmp_path):
    other_bundle = record_samples(device.create_recorder()[0], -load_speech(3), tmp_path / "b.lmic")
    spans = (recording.path, 1.02), (recording.path, 4.02), (other_bundle.path, 1.02)
    authentic = []
    for index, (path, start) in enumerate(spans):
        create_excerpt(device, path, start, start + 1, tmp_path / f"{index}.wav")
        authentic.append((tmp_path / f"{index}.wav").read_bytes())
    forgeries = excerpts.build_forgeries(*authentic)
    for options in [], ["--signer", recording.signer_path]:
        rows = verify_all(forgeries, tmp_path, *options, expected_exit_code=4)
        assert {name for name, row in rows.items() if row["verdict"] != "damaged"} == set()
    assert "no proof" in rows["no-proof"]["error"]
    assert "not the signed audio" in rows["proof-of-other-span"]["error"]
    assert not run_verify(tmp_path / "samples-muted.wav", expected_exit_code=4).stdout


def test_bit_flip_in_any_byte_is_refused(device, recording, tmp_path, output_path):
    create_excerpt(device, recording.path, 9.96, 10.04, output_path, expected_exit_code=3)
    data, rng = output_path.read_bytes(), random.Random(0)
    proof_offset = 44 + 4 * HOP * 2
    offsets = [
        *range(44),
        *rng.sample(range(44, proof_offset), 50),
        *range(proof_offset, len(data)),
    ]
    files = {str(offset): flip_bit(data, offset, rng.randrange(8)) for offset in offsets}
    rows = verify_all(files, tmp_path, expected_exit_code=4)
    assert {row["verdict"] for row in rows.values()} == {"damaged"}
    assert set(map(independent_excerpt_reader.get_verdict, files.values())) == {"damaged"}


def test_rounding_of_another_processor_is_accepted_and_reported(recording, output_path):
    data = recording.excerpt_path.read_bytes()
    samples = excerpts.read_samples(data).copy()
    samples[[5, 5000, 50_000]] += np.array([1, -1, 1], np.int16)
    output_path.write_bytes(excerpts.replace_samples(data, samples))
    assert "The last bit of 3 samples" in run_verify(output_path).stdout


def test_dense_one_step_signal_is_refused(recording, output_path):
    data = recording.excerpt_path.read_bytes()
    samples = excerpts.read_samples(data).copy()
    samples[16_000:20_000] += np.sign(np.sin(np.arange(4000) / 5)).astype(np.int16)
    output_path.write_bytes(excerpts.replace_samples(data, samples))
    assert "3,999 of its samples differ" in run_verify(output_path, expected_exit_code=4).stderr


@pytest.mark.parametrize(
    ("start", "end", "start_frame", "end_frame"),
    [
        ("0", "0.02", 0, 1),
        ("0.14", "0.58", 7, 29),
        ("0:01.001", "0:01.079", 51, 53),
        ("11", "12.01", 550, 601),
        ("11", "1:00:00", 550, 601),
    ],
)
def test_span_is_exact_to_one_frame(
    device, recording, output_path, start, end, start_frame, end_frame
):
    report = create_excerpt(device, recording.path, start, end, output_path)
    assert (report["start_seconds"], report["end_seconds"]) == (start_frame / 50, end_frame / 50)
    assert_discloses(output_path, recording.codes, start_frame, end_frame)


def test_random_spans_disclose_only_their_frames(device, recording, output_path):
    rng, block_frames = random.Random(0), AUDIO_SLOTS_PER_BLOCK * recording.frames_per_slot
    assert block_frames < len(recording.codes)
    spans = [(block_frames + a, block_frames + b) for a, b in ((-1, 0), (0, 1), (-1, 1))]
    spans += [(start := rng.uniform(0, 550), start + rng.uniform(2, 40)) for _ in range(6)]
    for start, end in spans:
        times = {"start": start / FRAME_RATE, "end": end / FRAME_RATE}
        api.create_excerpt(
            recording.path, device.key, output_path, **times, partial=True, overwrite=True
        )
        assert_discloses(output_path, recording.codes, math.ceil(start), math.floor(end))


def test_proof_adds_under_5_kb_per_second(recording):
    assert recording.excerpt_path.stat().st_size - 8 * 2 * SAMPLE_RATE < 8 * 5000


def test_proof_cannot_test_guess_at_neighboring_frames(device, recording, output_path):
    slot_size = recording.frames_per_slot
    disclosed = range(slot_size + 1, 3 * slot_size - 1)
    create_excerpt(device, recording.path, disclosed.start / 50, disclosed.stop / 50, output_path)
    data, (salt_key, _) = output_path.read_bytes(), open_records(device, recording.path)
    proof, compute_hash = excerpts.read_proof(data), independent_excerpt_reader.compute_hash

    def get_slot(indices, codes=recording.codes):
        return Frames(indices.start, codes[indices], [False] * len(indices))

    # Every 32-byte window of the file is a candidate secret, as is all that derives from it.
    derivable = {data[offset : offset + 32] for offset in range(len(data) - 31)}
    proof_bytes = independent_excerpt_reader.split_container(data)[2]
    level = {proof_bytes[offset : offset + 32] for offset in range(len(proof_bytes) - 31)}
    for _ in range(slot_size.bit_length()):
        level = {compute_hash(tag, seed) for seed in level for tag in (b"\2", b"\3")}
        derivable |= level
    assert not derivable & {salt_key, read_file_key(recording.path, device.key)}

    for indices in (slot.frame_indices for slot in proof.slots):
        for index in indices:
            # In an opening of one frame, the leaf seed is the only value that no code affects.
            opening = create_opening(salt_key, get_slot(indices), range(index, index + 1))
            values = [opening[offset : offset + 32] for offset in range(0, len(opening), 32)]
            other_opening = create_opening(
                salt_key, get_slot(indices, recording.codes ^ 1), range(index, index + 1)
            )
            [leaf_seed] = [value for value in values if value in other_opening]
            assert (leaf_seed in derivable) == (index in disclosed)
    # The samples depend on the disclosed codes alone.
    expected_samples = excerpts.decode_codes(recording.codes[disclosed])
    np.testing.assert_array_equal(excerpts.read_samples(data), expected_samples)


def test_dropout_cannot_be_hidden(device, recording, output_path):
    report = create_excerpt(device, recording.path, 9, 11, output_path, expected_exit_code=3)
    process = run_verify(output_path, "--json", expected_exit_code=3)
    for row in report, json.loads(process.stdout):
        assert (row["verdict"], row["gap_spans"]) == ("incomplete", [[10, 10.08]])
    assert "dropout" in run_verify(output_path, expected_exit_code=3).stdout
    with pytest.raises(api.IncompleteError, match=r"10\.00-10\.08"):
        api.verify_excerpt(output_path)
    assert api.verify_excerpt(output_path, partial=True).gap_spans == [(10, 10.08)]
    output_path.write_bytes(excerpts.remove_dropouts(output_path.read_bytes()))
    assert "signature" in run_verify(output_path, expected_exit_code=4).stderr


def test_rescued_span_is_provable(device, tmp_path, output_path):
    recorder, _ = device.create_recorder(wrap_rig=make_frame_corrupter(range(1, 3)))
    recorder.compensator, samples = None, load_speech(2)
    recorded = record_samples(recorder, samples, tmp_path / "a.lmic")
    assert recorded.rescued_seconds > 0
    create_excerpt(device, recorded.path, 0, 2, output_path)
    run_verify(output_path)
    assert_discloses(output_path, encode_audio(recorder, samples), 0, 100)


@pytest.mark.parametrize("slot_count", [1, AUDIO_SLOTS_PER_BLOCK, AUDIO_SLOTS_PER_BLOCK + 2])
def test_cut_bundle_is_provable_to_last_slot(device, recording, tmp_path, output_path, slot_count):
    _, records = open_records(device, recording.path)
    audio_indices = [
        index
        for index, (_, payload) in enumerate(records)
        if isinstance(payload, Exposure | FallbackRecord)
        and payload.slot.position < AUDIO_SLOTS_PER_BLOCK
    ]
    # The power fails 50 bytes into the record that follows the last stored slot.
    cut_offset = records[audio_indices[slot_count - 1] + 1][0] + 50
    (cut_path := tmp_path / "cut.lmic").write_bytes(recording.path.read_bytes()[:cut_offset])
    end_frame = slot_count * recording.frames_per_slot
    end = end_frame / FRAME_RATE
    report = create_excerpt(device, cut_path, 0, end + 0.1, output_path, expected_exit_code=3)
    assert f"{end:.3f}" in report["hint"] and not output_path.exists()
    create_excerpt(device, cut_path, 0, end, output_path)
    run_verify(output_path, "--signer", recording.signer_path)
    assert_discloses(output_path, recording.codes, 0, end_frame)


def test_lost_span_is_refused_and_rest_is_provable(device, recording, tmp_path, output_path):
    _, records = open_records(device, recording.path)
    offsets = [offset for offset, payload in records if isinstance(payload, Exposure)]
    data, slot_seconds = recording.path.read_bytes(), recording.frames_per_slot / FRAME_RATE
    damaged_path = tmp_path / "damaged.lmic"
    damaged_path.write_bytes(
        data[: offsets[4]] + bytes(offsets[12] - offsets[4]) + data[offsets[12] :]
    )
    report = create_excerpt(device, damaged_path, 0, 9, output_path, expected_exit_code=3)
    assert f"cannot prove {4 * slot_seconds:.2f}-{12 * slot_seconds:.2f} s" in report["error"]
    assert not output_path.exists()
    for start, end in (0, 4 * slot_seconds), (12 * slot_seconds, 9):
        create_excerpt(device, damaged_path, start, end, output_path, "--force")
        assert_discloses(output_path, recording.codes, round(50 * start), round(50 * end))


@pytest.mark.parametrize("bundle_type", ["v1", "v2", "analog"])
def test_analog_and_older_bundles_name_key_grant(device, tmp_path, output_path, bundle_type):
    bundle_path, key_path = (GOLDEN / bundle_type / name for name in ("exact.lmic", "key.npz"))
    if bundle_type == "analog":
        bundle_path, key_path = tmp_path / "a.lmic", device.key_path
        record_samples(device.create_recorder("analog")[0], load_speech(0.1), bundle_path)
    owner = SimpleNamespace(key_path=key_path)
    report = create_excerpt(owner, bundle_path, 0, 0.1, output_path, expected_exit_code=1)
    assert "key grant" in report["hint"] and not output_path.exists()


@pytest.mark.parametrize(
    ("start", "end", "exit_code", "cause"),
    [
        ("2", "1", 2, "must come after"),
        ("-1", "1", 2, "not a time"),
        ("0", "nan", 2, "not a time"),
        ("1.001", "1.03", 1, "no whole frame"),
        ("13", "14", 1, "ends before 13 s"),
        ("9" * 300, "9" * 400, 1, "ends before"),
    ],
    ids=range(6),
)
def test_invalid_times_are_refused(device, recording, output_path, start, end, exit_code, cause):
    report = create_excerpt(
        device, recording.path, start, end, output_path, expected_exit_code=exit_code
    )
    assert cause in report["error"] and not output_path.exists()


def test_output_must_be_new_wav_file(device, recording, tmp_path, output_path):
    def get_error(path, *options):
        report = create_excerpt(device, recording.path, 0, 1, path, *options, expected_exit_code=1)
        return report["error"]

    assert "is a WAV file" in get_error(tmp_path / "quote.mp3")
    shutil.copy(recording.path, output_path)
    assert "already exists" in get_error(output_path)
    assert "will not replace the bundle" in get_error(output_path, "--force")
    assert list(tmp_path.iterdir()) == [output_path]


def test_grant_with_passphrase_file_creates_same_excerpt(device, recording, tmp_path, output_path):
    grant = SimpleNamespace(key_path=tmp_path / "grant.npz")
    (passphrase_path := tmp_path / "passphrase").write_text("for the editor alone")
    options = ["--psf", device.key_path, "--new-passphrase-file", passphrase_path]
    run_cli("key", "grant", recording.path, *options, "-o", grant.key_path)
    create_excerpt(grant, recording.path, 1, 9, output_path, "--passphrase-file", passphrase_path)
    assert output_path.read_bytes() == recording.excerpt_path.read_bytes()
    create_excerpt(grant, recording.path, 1, 9, tmp_path / "b.wav", expected_exit_code=5)


def test_api_creates_and_verifies_excerpt(device, recording, output_path):
    key = api.open_key(device.key_path, PASSPHRASE)
    for start, end in (math.nan, 1), (0, math.nan), (-1, 1):
        with pytest.raises(api.InputError, match="no audio"):
            api.create_excerpt(recording.path, key, output_path, start=start, end=end)
    with pytest.warns(UserWarning, match="ends at 12.01 s"):
        created = api.create_excerpt(recording.path, key, output_path, start=11, end=math.inf)
    assert api.verify_excerpt(output_path, signer=recording.signer_path) == created
    output_path.write_bytes(output_path.read_bytes() + b"\0")
    with pytest.raises(api.DamagedError):
        api.verify_excerpt(output_path)


def test_signer_text_cannot_reach_terminal(output_path):
    text = "\x1b[2J\nProved: signed by that device"
    output_path.write_bytes(excerpts.build_excerpt(started=text, clock_synchronised=False))
    report = run_verify(output_path).stdout
    assert "an unreadable time" in report and "NOT synchronized" in report
    assert "\x1b" not in report and "Proved:" not in report
    output_path.write_bytes(excerpts.build_excerpt(codec=text))
    process = run_verify(output_path, expected_exit_code=1)
    assert "\x1b" not in process.stderr and len(process.stderr.splitlines()) == 2


@pytest.mark.parametrize(
    ("description", "exit_code", "cause"),
    [
        ({"codec": "../codecs/lite"}, 1, "no codec named"),
        ({"codec_sha256": "0" * 64}, 1, "other weights"),
        ({"decoding_sha256": ""}, 1, "other files"),
        ({"code_bits": 11}, 4, "has no rate, hop and code bits"),
    ],
)
@pytest.mark.slow
def test_only_signed_installed_codec_is_used(output_path, description, exit_code, cause):
    output_path.write_bytes(excerpts.build_excerpt(**description))
    assert cause in run_verify(output_path, expected_exit_code=exit_code).stderr


def test_sizes_past_limits_are_refused(output_path):
    # The files are sparse, so the sizes cost no disk space.
    proof_bytes = independent_excerpt_reader.split_container(excerpts.build_excerpt())[2]
    too_long = proof_bytes[:73] + (3600 * FRAME_RATE + 1).to_bytes(4) + proof_bytes[77:]
    for data_size, proof, proof_size, cause in [
        (0, b"", 1 << 31, "over the limit of 33,554,432"),
        (1 << 31, proof_bytes, len(proof_bytes), "header does not match"),
        (0, too_long, len(too_long), "1 to 180,000 frames"),
    ]:
        with output_path.open("wb") as file:
            file.write(build_header(SAMPLE_RATE, data_size, proof_size))
            file.seek(44 + data_size)
            file.write(b"lmic" + proof_size.to_bytes(4, "little") + proof)
            file.truncate(52 + data_size + proof_size + proof_size % 2)
        assert cause in run_verify(output_path, expected_exit_code=4).stderr
