"""What a world shows to the people who watch it."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Scene:
    """One tick as `World.scene()` draws it. Agents never see it."""

    headline: str = ""
    """The time, the weather, the phase: one line."""
    places: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Each place's name and position. x grows to the right and y downwards."""
    streets: list[tuple[str, str]] = field(default_factory=list)
    """Pairs of places that are joined."""
    people: dict[str, str] = field(default_factory=dict)
    """Each character's name and the place where it is."""
    speech: list[tuple[str, str]] = field(default_factory=list)
    """Who spoke in this tick, and the words."""
    news: list[str] = field(default_factory=list)
    """What happened in this tick that belongs in the story of the run."""
