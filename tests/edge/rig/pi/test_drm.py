"""Tests of screen selection, on a sysfs tree with the connectors of a Raspberry Pi 5."""

from unittest.mock import MagicMock

import pytest

from edge.config import ScreenConfig
from edge.errors import HardwareError
from edge.rig.pi import drm, screen


def create_connectors(directory, statuses):
    for name, status in statuses.items():
        (directory / name).mkdir()
        (directory / name / "status").write_text(f"{status}\n")
        (directory / name / "modes").write_text("720x1280\n" * (status == "connected"))


@pytest.fixture(autouse=True)
def isolated_sysfs(tmp_path, monkeypatch):
    monkeypatch.setattr(drm, "DRM_DIRECTORY", tmp_path)


@pytest.mark.parametrize(("dsi_card", "hdmi_card"), [(0, 2), (2, 1)])
def test_numbers_span_cards_in_any_probe_order(tmp_path, dsi_card, hdmi_card):
    names = [f"card{dsi_card}-DSI-2", f"card{hdmi_card}-HDMI-A-1", f"card{hdmi_card}-HDMI-A-2"]
    create_connectors(tmp_path, dict.fromkeys(names, "connected"))
    create_connectors(tmp_path, {f"card{hdmi_card}-Writeback-1": "unknown"})
    expected = [(dsi_card, 0), (hdmi_card, 0), (hdmi_card, 1)]
    assert [drm.locate_screen(number) for number in range(3)] == expected
    with pytest.raises(HardwareError, match=r"screen 3 .* DSI-2, HDMI-A-1, HDMI-A-2$"):
        drm.locate_screen(3)


def test_disconnected_connectors_are_not_numbered(tmp_path):
    create_connectors(tmp_path, {"card1-HDMI-A-1": "disconnected"})
    assert drm.locate_screen(0) is None
    create_connectors(tmp_path, {"card1-HDMI-A-2": "connected"})
    assert drm.locate_screen(0) == (1, 0)


def test_sdl_receives_card_and_display_index(tmp_path, monkeypatch):
    create_connectors(tmp_path, {"card0-DSI-1": "connected", "card2-HDMI-A-1": "connected"})
    process_type = MagicMock()
    process_type.return_value.call_method.side_effect = [(480, 800, 60), 0.0]
    monkeypatch.setattr(screen, "_DisplayProcess", process_type)
    with screen.open_screen(ScreenConfig(number=1)):
        pass
    process_type.assert_called_once_with(
        {"SDL_VIDEODRIVER": "kmsdrm", "SDL_KMSDRM_DEVICE_INDEX": "2"}
    )
    assert process_type.return_value.call_method.call_args_list[0].args[1:] == ("open_window", 0)
