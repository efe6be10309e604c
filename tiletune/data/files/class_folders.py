"""A folder for each class, as in red/1.png or train/red/1.png. Its name is the answer."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from tiletune.data.files.suffixes import IMAGE_SUFFIXES, UNREADABLE_SUFFIXES, suffix_of

_NO_CLASSES = {"image", "images", "img", "imgs", "masks"}


def class_images(
    folder: Path, files: Sequence[Path], splits: Collection[str]
) -> dict[str, list[Path]]:
    """The images by their split's folder, or by "" without splits. Empty for any other layout.

    A split's name must be a folder's whole name, since test_tube and train may be classes.
    """
    images = [file for file in files if _is_image(file)]
    places = {image: image.relative_to(folder).parts[:-1] for image in images}
    tops = {place[0].lower() for place in places.values() if place}
    has_splits = tops.issubset(splits)
    if not has_splits and len(tops.intersection(splits)) > 1:
        return {}
    by_split: dict[str, list[Path]] = {}
    for image, place in places.items():
        by_split.setdefault(place[0].lower() if has_splits and place else "", []).append(image)
    # A split may lack classes, as the test split of a competition does.
    labelled = {
        split: images
        for split, images in by_split.items()
        if all(len(places[image]) == 1 + has_splits for image in images)
    }
    classes = {image.parent.name.lower() for images in labelled.values() for image in images}
    return labelled if len(classes) > 1 and classes.isdisjoint(_NO_CLASSES) else {}


def _is_image(file: Path) -> bool:
    return suffix_of(file.name) in IMAGE_SUFFIXES + UNREADABLE_SUFFIXES


class ClassFolders:
    def __init__(self, folder: Path, files: Sequence[Path]) -> None:
        self._names = [file.relative_to(folder).as_posix() for file in files if _is_image(file)]
        self.passed_over = [str(file.relative_to(folder)) for file in files if not _is_image(file)]

    def __len__(self) -> int:
        return len(self._names)

    def rows(self, start: int, stop: int) -> Iterator[Any]:
        return ({"file_name": n, "label": n.split("/")[-2]} for n in self._names[start:stop])
