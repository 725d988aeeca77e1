"""The named recipes, one JSON file each."""

from pathlib import Path

FOLDER = Path(__file__).parent
