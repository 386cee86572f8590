import shutil
import weakref

from edge.keys.device_key import DeviceKey
from edge.keys.keyfile import encrypt_key_file
from edge.keys.keyring import Keyring
from tests.support.device import PASSPHRASE, load_speech
from tests.support.faults import record_samples
from tests.support.playback import decode_bundle


def test_required_keys_open_once_and_sequentially(device, request, tmp_path):
    golden = request.config.rootpath / "tests" / "golden" / "v1"
    shutil.copy(golden / "key.npz", tmp_path / "a-old.npz")
    for name in ("b-new.npz", "c-backup.npz"):
        shutil.copy(device.key_path, tmp_path / name)
    (tmp_path / "a-unrelated.npz").write_bytes(encrypt_key_file({}, PASSPHRASE, "0" * 16))
    new_bundle = record_samples(
        device.create_recorder()[0], load_speech(0.3), tmp_path / "new.lmic"
    ).path
    opened_names, live_keys = [], weakref.WeakSet()

    def open_key(path, is_single_key):
        assert not live_keys
        opened_names.append(path.name)
        live_keys.add(key := DeviceKey.from_file(path, PASSPHRASE))
        return key

    def get_duration(path, key):
        return decode_bundle(path, key(), partial=True)[1].audio_seconds

    bundles = [golden / "exact.lmic", new_bundle, golden / "analog.lmic"]
    pairs = Keyring([tmp_path], open_key).iter_bundle_keys(bundles)
    durations = {path: get_duration(path, get_key) for path, get_key in pairs}
    assert [durations[path] for path in bundles] == [1, 0.3, 0.25]
    assert opened_names == ["b-new.npz", "a-old.npz"]
    opened_names.clear()
    keyring = Keyring([tmp_path], lambda path, _: opened_names.append(path.name) or device.key)
    assert [get_duration(*pair) for pair in keyring.iter_bundle_keys([new_bundle])] == [0.3]
    assert opened_names == ["b-new.npz"]
