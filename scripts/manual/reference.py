"""The pages whose entries are generated from the code."""

from scripts.manual import api, commands, macros

_GENERATORS = {
    "api.md": [api.entries],
    "commands.md": [commands.entries],
    "macros.md": [macros.entries, api.gin_entries],
}
_PLACE = "<!-- The site has the entries in place of what follows. -->"


def completed(name: str, text: str) -> str:
    """Returns the Markdown that the site shows for docs/`name`, whose own is `text`."""
    if name not in _GENERATORS:
        return text
    entries = (entry for generator in _GENERATORS[name] for entry in generator())
    return text[: text.index(_PLACE)] + "\n\n".join(entries) + "\n"
