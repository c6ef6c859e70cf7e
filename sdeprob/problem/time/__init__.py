"""Where in time a problem needs the edge of a step: its dates, its switches and its pulses."""
