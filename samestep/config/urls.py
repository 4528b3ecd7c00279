"""Which keys of a recipe may not be URLs."""

from samestep.config.recipe import Recipe
from samestep.files import refuse_url


def refuse_urls(recipe: Recipe, *, maybe_stored: bool) -> None:
    """Early, and by key.

    An old run may record a URL that was made into a local folder, and its recipe must still load. So in one
    that may be a run's, the places to write at are refused only when they are used.
    """
    places = [
        ("run_dir", not maybe_stored and recipe.run_dir),
        ("tokenizer", recipe.tokenizer),
        ("model.pretrained", recipe.model.pretrained),
        ("eval.hellaswag", recipe.eval.hellaswag),
        ("data.chat.template", "{" not in (recipe.data.chat.template or "") and recipe.data.chat.template),
    ]
    for key, sources in [("data.train", recipe.data.train), ("data.val", recipe.data.val)]:
        places += [
            (key, source.hub or source.path) for source in sources if not (maybe_stored and source.fetch)
        ]

    for key, place in places:
        if isinstance(place, str):
            refuse_url(place, key)
