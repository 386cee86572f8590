"""Tests of commands that take several bundles from several calibrations."""

import shutil
from datetime import datetime, timedelta

import numpy as np
import soundfile

from edge import api
from edge.keys.keyfile import read_plaintext_fingerprint
from tests.support.device import PASSPHRASE, run_cli, run_cli_json
from tests.support.playback import decode_bundle

OTHER_PASSPHRASE = "another long passphrase"
# Without the variable or a controlling terminal, the prompt reads standard input.
PROMPT_OPTIONS = {"env": {"LMIC_PASSPHRASE": None}, "start_new_session": True}


def get_column(report, name):
    return [row[name] for row in report["bundles"]]


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])


def test_listing_without_keys_omits_times(recordings, device):
    report = run_cli_json("info", recordings.directory)
    assert get_column(report, "bundle") == list(
        map(str, (recordings.long_bundle, recordings.short_bundle, recordings.v1_bundle))
    )
    assert get_column(report, "audio_seconds") == get_column(report, "started") == [None] * 3
    assert get_column(report, "key")[0] == device.metadata["key"] and report["totals"] == {
        "complete": 3
    }


def test_listing_shows_local_times_and_durations(recordings):
    report = run_cli_json("info", recordings.directory, "--psf", recordings.key_directory)
    assert (get_column(report, "audio_seconds"), report["audio_seconds"]) == ([3, 0.5, 1], 4.5)
    text = run_cli(
        "info", recordings.directory, "--psf", recordings.key_directory, env={"TZ": "XYZ-9"}
    ).stdout
    local_time = datetime.fromisoformat(get_column(report, "started")[2]) + timedelta(hours=9)
    assert text.splitlines()[1].startswith(f"{local_time:%Y-%m-%d %H:%M:%S}")


def test_batch_continues_after_errors_and_exits_with_worst(recordings, directory_copy, device):
    truncate_file(directory_copy / "a.lmic")
    (directory_copy / "0.lmic").write_text("junk")
    key_options = ["--psf", recordings.key_directory / "0-old.npz", "--psf", device.key_path]
    report = run_cli_json("verify", directory_copy, *key_options, expected_exit_code=3)
    assert get_column(report, "verdict") == [None, "incomplete", "complete", "complete"]
    assert report["totals"] == {"failed": 1, "incomplete": 1, "complete": 2}
    report = run_cli_json("info", directory_copy, *key_options, expected_exit_code=3)
    assert 1 < get_column(report, "audio_seconds")[1] < 3
    process = run_cli(
        "info",
        directory_copy,
        "--psf",
        recordings.key_directory / "0-old.npz",
        expected_exit_code=5,
    )
    assert process.stderr.count(f"are for key {device.metadata['key']}") == 1
    assert "incomplete and without a key" in process.stdout


def test_concurrent_short_bundles_give_the_results_of_separate_commands(recordings, tmp_path):
    directory, output_directory = tmp_path / "in", tmp_path / "out"
    directory.mkdir()
    sources = [recordings.short_bundle, recordings.long_bundle, recordings.v1_bundle] * 4
    for index, source in enumerate(sources):
        shutil.copy(source, directory / f"{index:02}.lmic")
    truncate_file(directory / "04.lmic")
    arguments = [directory, "--psf", recordings.key_directory]
    expected_verdicts = ["complete"] * 4 + ["incomplete"] + ["complete"] * 7
    report = run_cli_json("verify", *arguments, expected_exit_code=3)
    assert get_column(report, "verdict") == expected_verdicts
    run_cli("play", *arguments, "-o", output_directory, expected_exit_code=3)
    assert not (output_directory / "04.wav").exists()
    # The first bundle of each key is decoded alone.
    for index in {*range(3, len(sources))} - {4}:
        actual, expected = (
            soundfile.read(output_directory / f"{n:02}.wav")[0] for n in (index, index % 3)
        )
        np.testing.assert_array_equal(actual, expected)


def test_each_passphrase_is_prompted_once(recordings, tmp_path):
    key_directory = shutil.copytree(recordings.key_directory, tmp_path / "keys")
    info_command = ["info", recordings.directory, "--psf", key_directory]
    assert (
        run_cli(*info_command, input=f"{PASSPHRASE}\n", **PROMPT_OPTIONS).stderr.count("Passphrase")
        == 1
    )
    run_cli(
        "key", "passwd", key_directory / "0-old.npz", env={"LMIC_NEW_PASSPHRASE": OTHER_PASSPHRASE}
    )
    process = run_cli(*info_command, input=f"{PASSPHRASE}\n{OTHER_PASSPHRASE}\n", **PROMPT_OPTIONS)
    assert process.stderr.count("Passphrase") == 2
    process = run_cli(*info_command, expected_exit_code=5)
    assert (
        "wrong passphrase for" in process.stderr and "2 complete, 1 without a key" in process.stdout
    )


def test_key_info_shows_fingerprint_without_passphrase(device):
    assert run_cli_json("key", "info", device.key_path, **PROMPT_OPTIONS) == {
        "key": device.metadata["key"]
    }
    text = run_cli("key", "info", device.key_path, input=f"{PASSPHRASE}\n", **PROMPT_OPTIONS).stdout
    assert f" {device.metadata['fit_db']:.1f}\n" in text


def test_directory_export_keeps_names_and_dates_and_resumes(recordings, device, tmp_path):
    output_directory = tmp_path / "out"
    play_command = [
        "play",
        recordings.directory,
        "--psf",
        recordings.key_directory,
        "-o",
        output_directory,
    ]
    run_cli(*play_command)
    wav_paths = sorted(path for path in output_directory.rglob("*") if path.is_file())
    assert wav_paths == [
        output_directory / "a.wav",
        output_directory / "b 2.5 é.wav",
        output_directory / "last year" / "old.wav",
    ]
    assert {path.stat().st_mode & 0o777 for path in (output_directory, *wav_paths)} == {
        0o700,
        0o600,
    }
    with soundfile.SoundFile(wav_paths[0]) as wav_file:
        assert wav_file.date == api.describe(recordings.long_bundle, device.key)["started"]
        np.testing.assert_allclose(
            wav_file.read(), decode_bundle(recordings.long_bundle, device.key)[0], atol=2e-5
        )
    original_inode = wav_paths[0].stat().st_ino
    wav_paths[1].unlink()
    assert get_column(run_cli_json(*play_command), "skipped") == [True, False, True]
    assert wav_paths[0].stat().st_ino == original_inode and wav_paths[1].exists()

    # Another bundle's export and a truncated export are neither skipped nor replaced.
    shutil.copy(wav_paths[0], wav_paths[1])
    truncate_file(wav_paths[0])
    expected_contents = [path.read_bytes() for path in wav_paths]
    assert run_cli(*play_command, expected_exit_code=1).stderr.count("not a finished export") == 2
    assert [path.read_bytes() for path in wav_paths] == expected_contents
    assert run_cli_json(*play_command, "--force")["totals"] == {"written": 3}


def test_skipped_item_reports_source_and_sequence_number(recordings, tmp_path):
    bundles = [recordings.short_bundle, recordings.v1_bundle]
    play_command = ["play", *bundles, "--psf", recordings.key_directory, "-o", tmp_path]
    written_report, skipped_report = run_cli_json(*play_command), run_cli_json(*play_command)
    assert get_column(skipped_report, "skipped") == [True, True]
    for name in ("source", "sequence_number"):
        expected = [api.describe(bundle)[name] for bundle in bundles]
        assert get_column(skipped_report, name) == get_column(written_report, name) == expected


def test_partial_export_is_replaced_by_complete_copy(recordings, device, tmp_path):
    truncate_file(bundle := shutil.copy(recordings.long_bundle, tmp_path / "a.lmic"))
    play_command = ["play", bundle, "--psf", device.key_path, "-o", f"{tmp_path}/out/"]
    run_cli(*play_command, expected_exit_code=3)
    assert not list(tmp_path.rglob("*.wav"))
    for is_skipped in (False, True):
        report = run_cli_json(*play_command, "--partial", expected_exit_code=3)
        assert get_column(report, "skipped") == [is_skipped]
    shutil.copy(recordings.long_bundle, bundle)
    run_cli(*play_command)
    assert soundfile.info(tmp_path / "out" / "a.wav").duration == 3


def test_anonymized_export_has_no_date_and_rejects_plain_export(
    recordings, device, whisper_base, tmp_path
):
    play_command = ["play", recordings.short_bundle, "--psf", device.key_path, "-o"]
    run_cli(*play_command, f"{tmp_path}/anonymized/", "--anonymize")
    with soundfile.SoundFile(next((tmp_path / "anonymized").iterdir())) as wav_file:
        assert wav_file.frames and not wav_file.date
    run_cli(*play_command, f"{tmp_path}/plain/")
    process = run_cli(*play_command, tmp_path / "plain", "--anonymize", expected_exit_code=1)
    assert "in this voice" in process.stderr


def test_output_name_collision_is_refused(recordings, device, tmp_path):
    colliding_bundle = shutil.copy(recordings.short_bundle, tmp_path / "A.lmic")
    play_command = [
        "play",
        recordings.long_bundle,
        colliding_bundle,
        "--psf",
        device.key_path,
        "-o",
        tmp_path / "out",
    ]
    assert "would both be written" in run_cli(*play_command, "--force", expected_exit_code=1).stderr
    assert [soundfile.info(path).duration for path in (tmp_path / "out").iterdir()] == [3]


def test_span_equals_slice_of_full_audio(recordings, device, tmp_path):
    play_command = ["play", recordings.long_bundle, "--psf", recordings.key_directory, "-o"]
    run_cli(*play_command, tmp_path / "whole.wav")
    run_cli(*play_command, tmp_path / "part.wav", "--start", "0:01.5", "--end", "2.25")
    full_audio, span_audio = (
        soundfile.read(tmp_path / name)[0] for name in ("whole.wav", "part.wav")
    )
    np.testing.assert_array_equal(span_audio, full_audio[24000:36000])
    process = run_cli(*play_command, tmp_path / "x.wav", "--start", "9", expected_exit_code=1)
    assert "length of 0:03" in process.stderr
    assert not (tmp_path / "x.wav").exists()


def test_invalid_arguments_report_cause(recordings, tmp_path):
    key_options = ["--psf", recordings.key_directory]
    for exit_code, message, arguments in [
        (
            2,
            "-o is a directory",
            ["play", recordings.directory, *key_options, "-o", tmp_path / "all.wav"],
        ),
        (2, "one bundle", ["play", recordings.directory, *key_options, "-o", "-"]),
        (2, "one bundle", ["play", recordings.directory, *key_options, "--start", "1"]),
        (
            2,
            "after --start",
            ["play", recordings.long_bundle, *key_options, "--start", "2", "--end", "1"],
        ),
        (2, "not a time", ["play", recordings.long_bundle, *key_options, "--start", "nan"]),
        (2, "one key", ["reconstruct", "in.npz", "-o", "out.npz", *key_options, *key_options]),
        (1, "no bundles in", ["verify", tmp_path]),
        (1, "no keys in", ["info", recordings.long_bundle, "--psf", recordings.directory]),
        (1, "but a key", ["info", recordings.key_directory / "new.key"]),
    ]:
        assert message in run_cli(*arguments, expected_exit_code=exit_code).stderr
    assert not list(tmp_path.iterdir())


def test_passwd_adds_fingerprint_to_version_1_key(recordings, tmp_path):
    v1_key_path, new_key_path = recordings.key_directory / "0-old.npz", tmp_path / "new.npz"
    run_cli(
        "key",
        "passwd",
        v1_key_path,
        "--out",
        new_key_path,
        env={"LMIC_NEW_PASSPHRASE": OTHER_PASSPHRASE},
    )
    assert read_plaintext_fingerprint(new_key_path) == api.describe(recordings.v1_bundle)["key"]
