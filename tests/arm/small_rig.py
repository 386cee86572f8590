"""The example's diffuser rig at a reduced size, so that it calibrates quickly under emulation."""

from examples.diffuser_rig import diffuser_rig

diffuser_rig.SCREEN_SHAPE, diffuser_rig.SENSOR_SHAPE = (144, 192), (30, 40)
diffuser_rig.Screen.size = diffuser_rig.SCREEN_SHAPE
diffuser_rig.Camera.shape = (3, *diffuser_rig.SENSOR_SHAPE)
open_rig = diffuser_rig.open_rig
