"""Builds the read-only disk that the guest mounts on /srv/bench. It is never cached."""

import importlib.util
import shutil

import soundfile

from tests.support.device import SPEECH_PATH
from tests.vm import image


def build_bench_disk(directory, copied_directories):
    """Build a disk with the current source and the stand-ins, and return its path.

    `copied_directories` maps names under /srv/bench to further directories of the host.
    """
    root, modules = directory / "bench", directory / "bench/python"
    shutil.copytree(image.VM_DIRECTORY / "bench", modules)
    ignore = shutil.ignore_patterns("__pycache__")
    for name in ("edge", "calibration", "models_onnx", "firmware", "systemd"):
        shutil.copytree(image.PROJECT_ROOT / name, root / "source" / name, ignore=ignore)
    for name in ("Makefile", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(image.PROJECT_ROOT / name, root / "source")
    support = image.PROJECT_ROOT / "tests/support"
    shutil.copytree(support / "fake_pins", modules, dirs_exist_ok=True)
    shutil.copy(support / "fake_libcamera.py", modules)
    picamera2 = importlib.util.find_spec("picamera2").submodule_search_locations[0]
    shutil.copytree(picamera2, modules / "picamera2")
    image.build_system_disks()
    image.run_guest_python(image.CACHE_DIRECTORY / "debian", "-m", "compileall", "-q", modules)
    for name, source in copied_directories.items():
        shutil.copytree(source, root / name)
    soundfile.write(root / "speech.wav", *soundfile.read(SPEECH_PATH, dtype="int16"))
    image.create_ext4_image(root, directory / "bench.img", "200M")
    return directory / "bench.img"
