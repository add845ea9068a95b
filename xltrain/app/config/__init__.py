"""Turns config files, command-line overrides and a saved run into a validated `Job`. Imports no torch.

A key such as `engine.max_steps=100` goes through these steps:

1. `overrides.py` parses the text into Hydra's `Override`.
2. `compose.py` merges the YAML files and applies the overrides, which gives a `DictConfig`. If the command resumes a
   run, `resume.py` has that run's saved config take the place of the files.
3. `job.py` resolves the `${...}`s, which gives plain dicts.
4. `validate.py` checks those, which gives the `Config` of `schema.py`. The value is now `job.config.engine.max_steps`.

`--help` imports `yaml_files.py`, so this file imports nothing.
"""
