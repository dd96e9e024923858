"""Builds the cached venvs that recipes need: `nemo-rl prefetch` without the models and the data."""

import argparse
import asyncio
import logging
import sys
import tempfile
from itertools import product

from nemo_rl.commands.prefetch import build_venvs
from nemo_rl.compat.load import load_recipe
from nemo_rl.config.secrets import Redactor
from nemo_rl.environments.gym.venv import RELEASES
from nemo_rl.errors import ComponentError, InputError
from nemo_rl.processes.children import Children
from nemo_rl.shipped import recipe_names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help="default: every shipped one")
    parser.add_argument("--gym", nargs="*", metavar="VERSION", help="default: every supported release")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    shipped = [name for name in recipe_names() if name != "grpo"]  # The base has no data, and cannot run alone.
    recipes = [load_recipe(name) for name in arguments.recipes or shipped]
    gym_recipes = [recipe for recipe in recipes if recipe.uses_gym]
    with tempfile.TemporaryDirectory() as log_dir:
        for recipe, version in product(gym_recipes, arguments.gym or RELEASES):
            env = recipe.changed({"env.nemo_gym.version": version}).env
            children = Children(log_dir, recipe.cluster.pass_env, Redactor(recipe))
            asyncio.run(build_venvs(env, children, bool(recipe.judge.model_name)))


if __name__ == "__main__":
    try:
        main()
    except (InputError, ComponentError) as error:
        sys.exit(f"error: {error}")
