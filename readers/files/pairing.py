"""Finds the files that belong together as one sample, side by side or in sibling folders.

Side by side, as in WebDataset, `a/x.jpg` and `a/x.cls` are the sample `a/x`, with the features
`jpg` and `cls`. In sibling folders, `images/x.jpg` and `masks/x.png` are the sample `x`, with the
features `images` and `masks`. Such folders are called *part folders* here.
"""

from __future__ import annotations

import functools
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from readers.errors import DataprepError
from readers.inventory import kinds
from readers.inventory.listing import Listing, Member
from readers.inventory.samples import Sample, split_name
from readers.inventory.split_folders import split_of_folder

_SPLIT = "(?:train|val|valid|test)"
_PART = (
    r"(?:(?:image|img|mask|label|annot(?:ation)?|ann|trimap|xml|depth|caption|transcript|input"
    r"|target|seg(?:mentation)?|ground_?truth)s?(?:tr|class|object)?"
    r"|jpegimages|(?:left|right)img8bit|gt(?:fine|coarse)?|rgb|disparity|hr|lr)"
)
_PART_NAME = re.compile(rf"(?:{_SPLIT}[-_]?)?{_PART}", re.IGNORECASE)
_PART_TAIL = re.compile(rf"(?<=.)[-_]{_PART}(?:_[a-z]+)*$", re.IGNORECASE)
_SPLIT_AND_PART = re.compile(rf"({_SPLIT})[-_]?({_PART})", re.IGNORECASE)
# What YOLO's tools leave among the label files.
_TOOL_FILE = re.compile(r"(?:^|/)(?:classes\.txt|[^/]*\.cache)$")
# More sibling folders than this are classes, or videos, and no parts of a sample.
MOST_PARTS = 12

# Splits a file's name into its sample's key and its feature.
Splitter = Callable[[str], tuple[str, str]]


def is_part_name(folder: str) -> bool:
    """Return True for a name such as `images` or `masks`, which says what its files are for."""
    return _PART_NAME.fullmatch(folder) is not None


def split_of_part(folder: str) -> str | None:
    """Return the split that a name such as `train_masks` or `valannot` states, or None."""
    joined = _SPLIT_AND_PART.fullmatch(folder)
    return split_of_folder(joined[1]) if joined else None


def _stem_and_tail(file: str) -> tuple[str, str]:
    """Split `x_mask.png` into `x` and `_mask`."""
    stem = unicodedata.normalize("NFC", kinds.split_suffix(file)[0])
    tail = _PART_TAIL.search(stem)
    return (stem[: tail.start()], tail[0]) if tail else (stem, "")


def _split_at_suffix(name: str) -> tuple[str, str]:
    folder, slash, file = name.rpartition("/")
    stem, tail = _stem_and_tail(file)
    extension = file[len(kinds.split_suffix(file)[0]) + 1 :]
    return folder + slash + stem, f"{tail[1:]}.{extension}".lstrip(".").lower()


def find_side_by_side(names: Sequence[str]) -> tuple[Splitter, list[str]] | None:
    """Return how files in one folder pair up, and the names of one sample. None if they don't.

    The key ends at the first dot, as in WebDataset, unless ending it before the suffix and a tail
    such as `_mask` makes the samples more alike.
    """
    found = []
    for split in (split_name, _split_at_suffix):
        samples: dict[str, dict[str, str]] = defaultdict(dict)
        for name in names:
            key, feature = split(name)
            samples[key][feature] = name
        if len(samples) == len(names):
            continue
        shapes = Counter(frozenset(sample) for sample in samples.values())
        # Kaggle's cat.0.jpg and cat.1.jpg are no sample called "cat".
        pairs = [s for s in shapes if len(s) > 1 and not any(re.match(r"\d+\.", f) for f in s)]
        if pairs and 10 * sum(map(shapes.__getitem__, pairs)) >= len(samples):
            usual = max(pairs, key=shapes.__getitem__)
            if shapes[usual] > 1 or len(pairs) == 1:
                example = next(s for s in samples.values() if s.keys() == usual)
                found.append((sum(map(len, shapes)), split, list(example.values())))
    return min(found, key=lambda one: one[0])[1:] if found else None


class PartFolders:
    """The sibling folders of one source whose files pair up by their stems.

    Class folders often number their files alike, so shared stems alone prove nothing. The folders
    must also have names such as `images` and `masks`, or different suffixes, or the very same
    stems that are more than a count.

    Args:
        names: The names of the source's files.
        is_wanted: Whether the user asked for samples, in which case shared stems are enough.

    Attributes:
        example: Two folders that pair up, or None if none do.
    """

    def __init__(self, names: Iterable[str], *, is_wanted: bool = False) -> None:
        self._files: dict[str, list[str]] = defaultdict(list)
        for name in names:
            folder, _, file = name.rpartition("/")
            self._files[folder].append(file)
        self._is_wanted, self._stems = is_wanted, functools.cache(self._stems_in)
        self.example: tuple[str, str] | None = None
        steps = _steps_of(list(self._files))
        parts = self._find_parts(steps)
        # For each part folder, the folder of its samples' keys and the part that it holds.
        self._places: dict[str, tuple[str, str]] = {}
        for folder, path in steps.items():
            if (at := next((n for n, step in enumerate(path) if step in parts), None)) is not None:
                rest = "".join(f"{step}/" for step in (*path[:at], *path[at + 1 :]))
                self._places[folder] = rest, path[at].rpartition("/")[2]

    def _find_parts(self, steps: Mapping[str, tuple[str, ...]]) -> set[str]:
        # The parts, with an example, by the strength of the evidence and by their depth.
        found: dict[tuple[bool, int], tuple[set[str], tuple[str, str]]] = {}
        for depth, family in _families(steps):
            first, *others = sorted(family, key=lambda step: -len(self._files[family[step]]))
            for other in others:
                pair = family[first], family[other]
                is_clear = all(is_part_name(step.rpartition("/")[2]) for step in (first, other))
                is_clear = is_clear or self._suffixes(pair[0]).isdisjoint(self._suffixes(pair[1]))
                if self._share_stems(*pair, is_clear=is_clear):
                    level = is_clear, 0 if is_clear else depth
                    found.setdefault(level, (set(), pair))[0].update((first, other))
        if not found:
            return set()
        if self._is_wanted and len(found) > 1 and (True, 0) not in found:
            one, other_pair, *_ = (" and ".join(pair) for _, pair in found.values())
            raise DataprepError(
                f"Files have the same names in {one}, and also in {other_pair}. Convert one folder "
                "of pairs at a time, or choose its files with the reader option members=PATTERN."
            )
        parts, self.example = found[max(found)]
        return parts

    def _suffixes(self, folder: str) -> set[str]:
        return {kinds.split_suffix(file)[1] for file in self._files[folder][:1000]}

    def _stems_in(self, folder: str) -> set[str]:
        return {_stem_and_tail(file)[0] for file in self._files[folder]}

    def _share_stems(self, first: str, second: str, *, is_clear: bool) -> bool:
        if not is_clear:
            if len(self._suffixes(first) | self._suffixes(second)) > 1:
                return False
            if not self._is_wanted:
                files = self._files[first]
                is_same = len(files) == len(self._files[second])
                return is_same and set(files) == set(self._files[second]) and _are_ids(files)
        stems = self._stems(first), self._stems(second)
        return 2 * len(stems[0] & stems[1]) >= min(map(len, stems))

    def splitter(self) -> Splitter:
        """Return the function that gives a file's key and its feature, if it is a part."""
        # A feature is named after its folder, and by tail and suffix only where that isn't enough.
        detail: Counter[str] = Counter()
        for folder, (_, part) in self._places.items():
            files = self._files[folder]
            if len(self._stems(folder)) < len(files):
                has_twins = len(set(map(_stem_and_tail, files))) < len(files)
                detail[part] = max(detail[part], 1 + has_twins)

        def split(name: str) -> tuple[str, str]:
            folder, _, file = name.rpartition("/")
            if folder not in self._places:
                return name, ""
            (rest, part), (stem, tail) = self._places[folder], _stem_and_tail(file)
            endings = tail.removeprefix(f"_{part}"), f".{kinds.split_suffix(file)[1]}"
            return rest + stem, part + "".join(endings[: detail[part]])

        return split


def may_have_parts(folders: Sequence[str]) -> bool:
    """Return False if the folders' names alone show that `PartFolders` would find none."""
    return bool(_families(_steps_of(folders)))


def _families(steps: Mapping[str, tuple[str, ...]]) -> list[tuple[int, dict[str, str]]]:
    """Return each small set of folders that differ in one step, by that step, with its depth."""
    families: dict[tuple[tuple[str, ...], ...], dict[str, str]] = defaultdict(dict)
    for folder, path in steps.items():
        for at, step in enumerate(path):
            if not split_of_folder(step):
                families[path[:at], path[at + 1 :]][step] = folder
    return [(len(lead), one) for (lead, _), one in families.items() if 1 < len(one) <= MOST_PARTS]


def _are_ids(files: Sequence[str]) -> bool:
    """Return True for names such as `ISIC_0024306`, and False for a count such as `img_1`."""
    stems = [kinds.split_suffix(file)[0] for file in files]
    if len(stems) < 2 or not all(re.search(r"\d", s) and not s.isdigit() for s in stems):
        return False
    is_one_pattern = len({re.sub(r"\d+", "0", stem, count=1) for stem in stems}) == 1
    return not is_one_pattern or max(int(re.findall(r"\d+", s)[0]) for s in stems) > len(stems)


def _steps_of(folders: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Cut each folder's path into steps, such that part folders differ in exactly one step.

    `train_masks` is two steps, and `annotations/trimaps` is one. Beside `train_masks`, a plain
    `train` stands for `train/images`.
    """
    paths = {folder: [n for n in folder.split("/") if n not in ("", ".")] for folder in folders}
    shared = count_shared(paths.values())
    has_joined = any(path and _SPLIT_AND_PART.fullmatch(path[-1]) for path in paths.values())
    steps = {}
    for folder, path in paths.items():
        own: list[str] = []
        for name in path[shared:]:
            if joined := _SPLIT_AND_PART.fullmatch(name):
                own += joined.groups()
            elif own and is_part_name(name) and is_part_name(own[-1].rpartition("/")[2]):
                own[-1] += f"/{name}"
            else:
                own.append(name)
        is_bare = has_joined and own and split_of_folder(own[-1])
        steps[folder] = (*path[:shared], *own, *(["images"] if is_bare else []))
    return steps


def count_shared(paths: Iterable[Sequence[str]]) -> int:
    """Count the leading names that all the paths have in common."""
    levels = [len(set(names)) == 1 for names in zip(*paths, strict=False)]
    return [*levels, False].index(False)


def group_samples(listing: Listing, source: str) -> list[Sample]:
    """Return a source's samples, ordered by first file. Count the side files as skipped."""
    members = list(listing.members())
    names = [member.name for member in members]
    folders = PartFolders(names, is_wanted=True)
    if folders.example:
        samples, others = _group(members, folders.splitter(), source)
    else:
        samples, others = _group(members, split_name, source)
        shapes = {frozenset(sample.members) for sample in samples}
        # WebDataset's own layout needs no second look.
        is_usual = len(shapes) == 1 and 1 < len(samples) < len(members)
        if not is_usual and (found := find_side_by_side(names)) and found[0] is not split_name:
            samples, others = _group(members, found[0], source)
    if others:
        listing.skipped["files beside the samples"] = others
    return samples


def _group(members: list[Member], split: Splitter, source: str) -> tuple[list[Sample], int]:
    """Return the samples, and the count of the documents and tools' files that belong to none."""
    samples: dict[str, Sample] = {}
    for member in members:
        key, feature = split(member.name)
        if not feature:
            if not kinds.is_plain(member.name):
                continue
            key, feature = split_name(member.name)
        fields = samples.setdefault(key, Sample(key, {})).members
        if feature in fields:
            raise DataprepError(
                f"{source}: the sample {key!r} has two {feature!r} files. "
                "Rename one, or convert without --group-by-key."
            )
        fields[feature] = member
    kept = [
        sample
        for sample in samples.values()
        if len(sample.members) > 1 or not _TOOL_FILE.search(sample.first_file)
    ]
    return kept, len(members) - sum(len(sample.members) for sample in kept)


class Grouper:
    """Groups the files of each source in turn, and refuses samples that are only halves.

    Args:
        split_of: Given a source and a file's folder, returns its split. With it, a sample that
            lacks a file which others of its split have is refused.
    """

    def __init__(self, split_of: Callable[[str, str], str | None] | None = None) -> None:
        self.features: set[str] = set()
        self._split_of = split_of
        self._firsts: dict[str | None, Sample] = {}
        self._lone_parts: set[str] = set()

    def group(self, listing: Listing, source: str) -> list[Sample]:
        """Return a source's samples, ordered by first file. Their files may lie apart."""
        samples = group_samples(listing, source)
        found = {feature for sample in samples for feature in sample.members}
        if found and self.features and found.isdisjoint(self.features):
            raise DataprepError(
                f"{source} has only {', '.join(sorted(found))} files, and the sources before it "
                f"only {', '.join(sorted(self.features))}. Samples don't span sources: put each "
                "one's files in one archive or folder, and name that."
            )
        self.features |= found
        if self._split_of:
            split_of = functools.cache(functools.partial(self._split_of, source))
            for sample in samples:
                split = split_of(sample.first_file.rpartition("/")[0])
                first = self._firsts.setdefault(split, sample)
                if first.members.keys() != sample.members.keys():
                    raise _lacks_a_file(source, first, sample)
            lone = {one.name.rpartition("/")[0] for one in samples if len(one.members) == 1}
            self._lone_parts.update(filter(is_part_name, "/".join(lone).split("/")))
            if len(self._lone_parts) > 1:
                raise DataprepError(
                    f"No file in {' pairs up with one in '.join(sorted(self._lone_parts)[:2])}. A "
                    "sample's files need one stem, and samples don't span sources: name the folder "
                    "or archive that holds them all."
                )
        return samples


def _lacks_a_file(source: str, *samples: Sample) -> DataprepError:
    short, full = sorted(samples, key=lambda sample: len(sample.members))
    feature = min(full.members.keys() - short.members.keys())
    return DataprepError(
        f"{source}: the sample {short.name!r} has no {feature!r} file, and {full.name!r} has one. "
        "Add the file, pass the reader option allow_missing=true to store what is missing as null, "
        "or choose the files with members=PATTERN."
    )
