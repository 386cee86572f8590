"""The LenslessMic paper's experiments, on its dataset or on speech through a simulated rig."""
