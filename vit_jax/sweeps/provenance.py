"""Records the inputs of a trial that its config only names, and detects changes to them."""

import functools
from pathlib import Path

from vit_jax.errors import UserError
from vit_jax.filesystem import read_json, write_json
from vit_jax.models import registry
from vit_jax.sweeps.actions import Action
from vit_jax.sweeps.code_fingerprint import fingerprint_code
from vit_jax.sweeps.file_fingerprint import fingerprint_files
from vit_jax.sweeps.trials import ResolvedTrial, get_train_config
from vit_jax.tasks.registry import get_task_type

PROVENANCE = "provenance.json"


class Provenance:
    """Reads each dataset once, so an instance serves one launch of a sweep."""

    def __init__(self) -> None:
        self._fingerprint_files = functools.cache(fingerprint_files)

    def record(self, trial_directory: Path, resolved_trial: ResolvedTrial, action: Action) -> None:
        write_json(trial_directory / PROVENANCE, self._fingerprint_inputs(resolved_trial, action))

    def require_unchanged(
        self, trial_directory: Path, resolved_trial: ResolvedTrial, action: Action
    ) -> None:
        """An input without a fingerprint on either side, such as deleted data, is not compared."""
        if not (trial_directory / PROVENANCE).exists():
            return
        stored = read_json(trial_directory / PROVENANCE)
        current = self._fingerprint_inputs(resolved_trial, action)
        if changed := [
            name for name in current if stored.get(name, current[name]) != current[name]
        ]:
            raise UserError(
                f"{' and '.join(changed)} changed after {trial_directory} ran. Restore the earlier "
                "version, remove that directory, or use a new workdir."
            )

    def _fingerprint_inputs(self, resolved_trial: ResolvedTrial, action: Action) -> dict[str, str]:
        config = get_train_config(resolved_trial)
        paths = {
            "dataset": config.dataset,
            "fewshot.dataset": config.fewshot.dataset,
            "distill.teacher": config.distill.teacher,
            "pretrained": None if resolved_trial["weights_from"] else config.pretrained,
        }
        fingerprints = {
            f"the content of {field}": fingerprint
            for field, path in paths.items()
            if path and (fingerprint := self._fingerprint_files(path))
        }
        fingerprints["the stage's action"] = fingerprint_code(action)
        fingerprints[f"the code of task={config.task}"] = fingerprint_code(
            get_task_type(config.task)
        )
        if registry.is_registered(name := str(config.model.get("name"))):
            family_name, spec = registry.resolve_model_name(name)
            fingerprints[f"the code of model.name={name}"] = fingerprint_code(
                # Only a model that a user registered is the sole member of its family.
                (registry.get_family(family_name).build, spec)
                if family_name == name
                else family_name
            )
        return fingerprints
