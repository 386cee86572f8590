"""Audio input and output: files, pipes, the microphone and the loudspeaker."""
