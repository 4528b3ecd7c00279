"""Which keys of a recipe may be URLs, and which URLs."""

from samestep.config.recipe import Recipe
from samestep.errors import InputError
from samestep.files import is_url, refuse_url, without_credentials

SOURCE_SCHEMES = ("s3", "gs", "hf", "file")
MIRROR_SCHEMES = ("s3", "gs", "file")


def require_usable_url(name: str, key: str, schemes: tuple[str, ...]) -> None:
    """A path passes. The recipe is stored, logged and published, so a URL in it may hold no secret."""
    if not is_url(name):
        return
    if (shown := without_credentials(name)) != name:
        raise InputError(
            f"{key}: {shown} holds credentials or a query, which would be stored with the run. Give them to "
            "the storage client, as in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )

    scheme, _, place = name.partition("://")
    if scheme not in schemes or not place.strip("/"):
        starts = ", ".join(f"{scheme}://" for scheme in schemes)
        raise InputError(
            f"{key}: {name} is a URL that samestep cannot use. Give a path, or a place under one of {starts}."
        )


def refuse_urls(recipe: Recipe, *, maybe_stored: bool) -> None:
    """Early, and by key.

    An old run may record a URL that was made into a local folder, and its recipe must still load. So in one
    that may be a run's, the places to write at are refused only when they are used.
    """
    places = [
        ("run_dir", not maybe_stored and recipe.run_dir),
        ("fork.run", recipe.fork and recipe.fork.run),
        ("tokenizer", recipe.tokenizer),
        ("model.pretrained", recipe.model.pretrained),
        ("objective.teacher", recipe.objective.teacher),
        ("tuning.adapter", recipe.tuning.adapter),
        ("eval.hellaswag", recipe.eval.hellaswag),
        ("data.chat.template", "{" not in (recipe.data.chat.template or "") and recipe.data.chat.template),
    ]
    for key, sources in [("data.train", recipe.data.train), ("data.val", recipe.data.val)]:
        for source in sources:
            if source.path and not source.fetch:
                require_usable_url(source.path, key, SOURCE_SCHEMES)
            elif not (maybe_stored and source.fetch):
                places.append((key, source.hub or source.path))

    if recipe.checkpoint.mirror:
        require_usable_url(recipe.checkpoint.mirror, "checkpoint.mirror", MIRROR_SCHEMES)
    for key, place in places:
        if isinstance(place, str):
            refuse_url(place, key)
