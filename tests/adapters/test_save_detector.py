"""A folder is read only when it holds one save, on a fake clock that is looked at each second."""

import itertools

import pytest

from loramux.adapters.registry.save_detector import SaveDetector
from loramux.adapters.sources.folder import FileStamp

FILES = ("config", "weights", "tokenizer")


def follow(writes, until_s=100, first_look_s=0):
    """Each time the folder is read: when, which save each file is of, and if it is a second half.

    `writes` are (time, file, save), to a folder that was saved long ago.
    """
    writes = sorted([*((-100, file, 0) for file in FILES), *writes], key=lambda write: write[0])
    detector, reads, last = None, [], dict.fromkeys(FILES, 0)
    for now_s in range(first_look_s, until_s):
        done = {file: (at_s, save) for at_s, file, save in writes if at_s <= now_s}
        stamps = {file: FileStamp(0, 0, int(at_s * 1e9)) for file, (at_s, _) in done.items()}
        saves = {file: save for file, (_, save) in done.items()}
        age_s = now_s - max(at_s for at_s, _ in done.values())
        detector = detector or SaveDetector(stamps, now_s, age_s, still_s=1, patience_s=10)
        detector.look(stamps, now_s)
        if saves == last:
            detector.accept()
        elif detector.is_over(now_s):
            reads.append((now_s, tuple(saves.values()), detector.is_second_half))
            detector.accept()
            last = saves
    return reads


@pytest.mark.parametrize("gap_s", [0.01, 3, 9])
@pytest.mark.parametrize("order", list(itertools.permutations(FILES)))
def test_a_slow_save_is_read_once_and_soon_after_its_last_file(order, gap_s):
    writes = [(5 + index * gap_s, file, 1) for index, file in enumerate(order)]
    ((at_s, saves, is_second_half),) = follow(writes)
    assert (saves, is_second_half) == ((1, 1, 1), False) and at_s <= writes[-1][0] + 2


@pytest.mark.parametrize("first_look_s", range(5, 13))
def test_a_first_look_in_the_middle_of_a_save_is_not_fooled(first_look_s):
    writes = [(5 + 3 * index, file, 1) for index, file in enumerate(FILES)]
    assert [saves for _, saves, _ in follow(writes, first_look_s=first_look_s)] == [(1, 1, 1)]


def test_a_save_that_starts_as_the_last_one_ends_is_not_taken_for_part_of_it():
    writes = [(5, "config", 1), (6, "tokenizer", 1), (8.1, "weights", 1), (8.2, "config", 2)]
    writes += [(11, "weights", 2), (14, "tokenizer", 2)]
    assert [saves for _, saves, _ in follow(writes)] == [(2, 2, 2)]


def test_large_weights_that_take_long_to_write_still_wait_for_their_config():
    writes = [(5 + step / 2, "weights", 1) for step in range(60)]
    writes += [(38, "config", 1), (38, "tokenizer", 1)]
    assert follow(writes) == [(39, (1, 1, 1), False)]


@pytest.mark.parametrize("file", FILES)
def test_an_edit_of_one_file_is_read_in_the_end(file):
    assert follow([(5, file, 1)]) == [(15, tuple(int(each == file) for each in FILES), False)]


def test_a_trainer_that_keeps_saving_all_but_its_tokenizer_is_followed():
    writes = [(5 * save, "config", save) for save in range(1, 19)]
    writes += [(5 * save + 3, "weights", save) for save in range(1, 19)]
    reads = [saves for _, saves, _ in follow(writes)]
    assert len(reads) >= 5 and all(config == weights for config, weights, _ in reads)


@pytest.mark.parametrize(("later_s", "is_second_half"), [(30, True), (80, False)])
def test_files_that_come_too_late_to_wait_for_complete_their_save(later_s, is_second_half):
    writes = [(5, "config", 1), (later_s, "weights", 1), (later_s, "tokenizer", 1)]
    assert follow(writes)[-1][1:] == ((1, 1, 1), is_second_half)
