"""What all layers share: arrays, devices, threads, the clock, caches, progress bars and a small network."""
