"""Starting real processes through `accelerate launch`."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def launch_command(config, *words, flags=()):
    path = config if isinstance(config, Path) else ROOT / "accelerate_configs" / f"{config}.yaml"
    return ["accelerate", "launch", "--config_file", str(path), *map(str, flags), *map(str, words)]


def launch(config, *words, flags=(), timeout=900):
    command = launch_command(config, *words, flags=flags)
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)


def train_all(config, recipes, folder, flags=()):
    """Train several recipes in one launch, since starting the processes takes longer than the runs."""
    listing = folder / "recipes.json"
    listing.write_text(json.dumps([recipe.model_dump(mode="json") for recipe in recipes]))
    done = launch(config, __file__, listing, flags=flags)
    assert done.returncode == 0, done.stderr[-6000:]
    return done


def recipe_file(recipe, path):
    path.write_text(recipe.model_dump_json())
    return path


if __name__ == "__main__":
    from samestep import train

    for listed in json.loads(Path(sys.argv[1]).read_text()):
        train(listed)
