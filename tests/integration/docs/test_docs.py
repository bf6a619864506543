"""The README and every page under docs/ are true: their code runs, and their links lead somewhere.

Every block is fenced and has a language. A page's blocks are taken in order, in a scratch folder
that has examples/. /mnt/nvme stands for a folder in it.

    python           runs on 2 ranks, as the next part of the page's one script
    python excerpt   is quoted from a script beside the page, which a test of its own runs
    sh               runs in a bash of its own, and no command may fail
    console          the same, for the lines that begin with "$ "
    json, yaml       is a config, and must pass `zeroimpl config check` without a warning
    text             is output or a drawing. One that begins with a command runs as `sh`

A block whose first line is `# name.py` is saved as that file, for a later block to run.
pages/support.py gives a fragment its names and a command its files, and says which blocks are
compared with real output. pages/exemptions.py lists the commands that CI can only check.
"""

import re
import tempfile

import pytest
from pages.exemptions import EXEMPT, exemption
from pages.markdown import PageError, all_pages, blocks, code_spans, name_of
from pages.references import FOREIGN, broken_references
from pages.running import run_page
from pages.shell import Shell, commands
from pages.support import SUPPORT, Support, printed

each_page = pytest.mark.parametrize("page", all_pages(), ids=name_of)


@pytest.fixture(scope="module")
def shell():
    with tempfile.TemporaryDirectory() as folder:  # tmp_path can be too long for a socket's name
        yield (shell := Shell(folder))
        shell.close()


@each_page
def test_the_blocks_run(page, tmp_path, shell):
    run_page(page, SUPPORT.get(name_of(page), Support()), tmp_path, shell)


@each_page
def test_what_a_page_points_to_exists(page):
    assert not (problems := broken_references(page)), "\n".join(problems)


def test_no_support_or_exemption_is_left_over():
    found = [block for page in all_pages() for block in blocks(page)]
    shell_blocks = [block for block in found if block.language in ("sh", "console")]
    used = {exemption(command) for block in shell_blocks for _, command in commands(block)}
    assert EXEMPT.keys() - used == set()
    assert SUPPORT.keys() - set(map(name_of, all_pages())) == set()
    assert FOREIGN - {span for page in all_pages() for _, span in code_spans(page)} == set()


# Planted faults. Each page below begins on line 3.


def planted(folder, text):
    (page := folder / "page.md").write_text(f"# A `page`, 1.0\n\n{text}\n".replace("~~~", "```"))
    return page


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("~~~\nls\n~~~", 3, "no language"),
        ("~~~pyhton\npass\n~~~", 3, "unknown language pyhton"),
        ("- a list\n\n  ~~~\n  ls\n  ~~~", 5, "no language"),
        ("    import torch", 3, "not fenced"),
        ("<pre>ls</pre>", 3, "not fenced"),
        ("~~~text\nopen", 3, "not closed"),
        ("~~~text\nopen\n~~~python\npass\n~~~", 3, "not closed"),
        ("~~~python\nx = 1\n~~~\n~~~python\nx.y\n~~~", 6, 'page.md", line 7.*attribute .y'),
        ("~~~python\nimport torch\nassert not torch.distributed.get_rank()\n~~~", 3, "rank 1"),
        ("~~~python excerpt\npass\n~~~", 3, "no script beside the page"),
        ("~~~python\n# a.py\npass\n~~~", 3, "no later block uses a.py"),
        ("~~~python\n# a.py\n1 / 0\n~~~\n~~~sh\npython a.py\n~~~", 8, "ZeroDivisionError"),
        ("~~~sh\necho 'a\nb'\nzeroimpl config chek\ntrue\n~~~", 6, "invalid choice"),
        ("~~~sh\nzeroimpl run -m no_such_module\n~~~", 4, "Rank 0 exited with status 1"),
        ("~~~sh\npython -c 'import os; os.kill(os.getpid(), 9)' | cat\n~~~", 4, "status 137"),
        ("~~~text\nzeroimpl gone\n~~~", 4, "invalid choice"),
        ("~~~sh\nif true; then\n~~~", 4, "no whole command"),
        ("~~~console\n$ true\nfalse\n$ false\n~~~", 6, "status 1"),
        ("~~~sh\npython -m benchmarks race --round-count 3\n~~~", 4, "unrecognized arguments"),
        ("~~~sh\nzeroimpl run --nnodes 2 a.py\n~~~", 4, "give --hostfile"),
        ("~~~sh\nmake gpu-test gpu-tset\n~~~", 4, "No rule"),
        ("~~~sh\nsudo apt-get install libaoi-dev\n~~~", 4, "does not install"),
        ('~~~json\n{"bf16": {},}\n~~~', 3, "line 1 column"),
        ('~~~json\n{"zero_optimization": {"stage": 4}}\n~~~', 3, "stage"),
        ('~~~json\n{"zero_optimization": {"stgae": 3}}\n~~~', 3, "stgae"),
        ("~~~yaml\ntrain_batch_size: -1\n~~~", 3, "train_batch_size"),
    ],
)
def test_a_faulty_block_fails_by_page_and_line(tmp_path, shell, text, line, message):
    with pytest.raises(PageError, match=f"(?s)page.md:{line}: .*{message}"):
        run_page(planted(tmp_path, text), Support(own_processes=True), tmp_path, shell)


@pytest.mark.parametrize(
    ("key", "message"), [("2 units", "page.md:6: '2 units' is not in"), ("gone", "0 blocks have")]
)
def test_stale_output_and_stale_support_fail(tmp_path, shell, key, message):
    page = planted(tmp_path, "~~~sh\necho 3 units\n~~~\n~~~text\n2 units\n~~~")
    with pytest.raises(PageError, match=message):
        run_page(page, Support(checks={key: printed()}), tmp_path, shell)


def test_broken_references_are_found_by_line(tmp_path):
    text = """[good](page.md#a-page-10), `tests/support/ranks.py`, `sharding/hooks.py`, `csrc/aio/`
[page](gone.md) ![image](gone.png) <img src="gone.svg">
[anchor](#gone) [line](page.md#L2)

| In a table |
|---|
| `ls tests/gone/` `runtime/ranks.py` `gone.cpp` |
| `zeroimpl config check` `zeroimpl gone` `zeroimpl doctor --gone` |"""
    problems = broken_references(planted(tmp_path, text))
    assert [
        re.search(r":(\d+): .*(?:no|:) '?([^\s']+)", problem).groups() for problem in problems
    ] == [
        *(("4", name) for name in ("gone.md", "gone.png", "gone.svg")),
        *(("5", name) for name in ("#gone", "#L2")),
        *(("9", name) for name in ("tests/gone/", "runtime/ranks.py", "gone.cpp")),
        *(("10", name) for name in ("gone", "--gone")),
    ]
