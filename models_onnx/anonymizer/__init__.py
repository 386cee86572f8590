"""Voice conversion: resynthesizes speech from soft units, pitch and a pseudo-speaker embedding."""
