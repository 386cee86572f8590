"""The checks that `lmic-edge doctor` runs on each part of a recorder."""
