"""The tests have the package's folders. CONTRIBUTING.md describes their tiers."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
