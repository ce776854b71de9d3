"""The exception for invalid user input, and helpers that format its messages."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Invalid user input. The message is one line that states the cause and the fix."""


def create_conflict_error(first: str, second: str, reason: str = "") -> UserError:
    """Creates the error for two mutually exclusive options.

    Args:
        first: The name of one option, with its value if that matters.
        second: The other option.
        reason: Why they conflict. Optional.

    Returns:
        The error, for the caller to raise.
    """
    reason = f": {reason}" if reason else ""
    return UserError(f"{first} cannot be combined with {second}{reason}. Change one of them.")


def format_suggestion(unknown_name: str, valid_names: Iterable[str]) -> str:
    """Formats the hint that follows an unknown-name error.

    Args:
        unknown_name: The name that the user passed.
        valid_names: The accepted names.

    Returns:
        A sentence with the only completion or the closest match, ignoring case, or else with
        the valid names.
    """
    valid_names = list(valid_names)
    by_lowercase = {name.lower(): name for name in valid_names}
    query = unknown_name.lower()
    completions = [name for name in by_lowercase if query and name.startswith(query)]
    matches = (
        completions if len(completions) == 1 else difflib.get_close_matches(query, by_lowercase)
    )
    if matches:
        return f"Did you mean '{by_lowercase[matches[0]]}'?"
    return f"Choose from {format_truncated_list(valid_names, 12)}."


def format_truncated_list(names: Iterable[str], limit: int = 4) -> str:
    """Formats names as a comma-separated, truncated list.

    Args:
        names: The names to list.
        limit: The maximum number of names to include.

    Returns:
        The list, which ends in "and N more" if it is truncated.
    """
    names = list(names)
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


def summarize_error(error: BaseException) -> str:
    """Summarizes a library's exception for inclusion in a `UserError`.

    Args:
        error: The exception.

    Returns:
        The first line of its message, or its type name if the message is empty.
    """
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
