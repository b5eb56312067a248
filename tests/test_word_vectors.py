import gzip
import re

import corpus
import numpy as np
import one_pass
import pytest
import subwords
import word_vectors

pytestmark = pytest.mark.usefixtures("standard_promotion")

TEXT = "Déjà vu, déjà lu.\nNaïve café\n"


@pytest.mark.parametrize(("name", "pack"), [("text", bytes), ("text.gz", gzip.compress)])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_every_way_of_saving_utf_8_gives_the_same_text(tmp_path, mark, line_end, name, pack):
    (tmp_path / name).write_bytes(pack((mark + TEXT.replace("\n", line_end)).encode()))
    assert corpus.read_text(tmp_path / name) == TEXT


def test_accents_stay_with_their_letters():
    assert corpus.split_words("cafe\u0301 हिन्दी x2y") == ["café", "हिन्दी", "x", "y"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "the file is empty"),
        (b"\xef\xbb\xbf \r\n", "the file is empty"),
        (gzip.compress(b"some text", mtime=0)[:-5], "ended before"),
        ("some text".encode("utf-16le"), "holds NULs.*--encoding"),
        (TEXT.encode()[:-2], "byte 0xc3 in position 32.*--encoding"),
        (TEXT.encode("cp1252"), "byte 0xe9 in position 1.*--encoding"),
        (b"a few a few words", "too little text"),
    ],
)
def test_an_unusable_file_gets_a_one_line_error(tmp_path, content, message):
    path = tmp_path / ("text.gz" if message == "ended before" else "text")
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{message}[^\n]*$"):
        word_vectors.main([str(path)])


@pytest.mark.parametrize(
    ("name", "message"), [("text", "overwrite"), ("no/out", "existing folder")]
)
def test_a_bad_destination_fails_before_training(tmp_path, name, message):
    with pytest.raises(SystemExit, match=message):
        word_vectors.main([str(tmp_path / "text"), "--save", str(tmp_path / name)])


@pytest.mark.usefixtures("fast_machine_code")
@pytest.mark.sweep
def test_it_learns_which_words_go_together_and_saves_them(tmp_path, capsys):
    rng = np.random.default_rng(0)
    topics = [[topic + letter for letter in "abcdefg"] for topic in "pqrstuvw"]
    text, saved = tmp_path / "text", tmp_path / "vectors"
    text.write_text("\n".join(" ".join(rng.choice(topics[i % 8], 300)) for i in range(200)))
    word_vectors.main([str(text), "--words", "Pa", "zz", "--save", str(saved), "--time", "0.01"])

    output = capsys.readouterr()
    before, after = map(float, re.findall(r"Held-out loss \w+: +(\S+)", output.out))
    assert after < 0.6 * before
    assert set(re.search("pa: (.*)", output.out)[1].split(", ")) == set(topics[0][1:])
    assert "zz: (not in the text)" in output.out
    assert re.search(r"Steps per second: jaxops [\d,]+, jax.grad with optax", output.out)
    assert "1500/1500 steps" in output.err
    header, *lines = saved.read_text().splitlines()
    assert header == "56 100"
    assert np.array([line.split()[1:] for line in lines], float).shape == (56, 100)


@pytest.mark.usefixtures("fast_machine_code")
@pytest.mark.sweep
def test_with_subwords_a_misspelt_word_gets_neighbours(tmp_path, capsys):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz"), 9)) for _ in range(32)]
    text, misspelt = tmp_path / "text", words[0][:-1] + "é"
    text.write_text("\n".join(" ".join(rng.choice(words[i % 8 :: 8], 300)) for i in range(200)))
    options = ["--subwords", "--width", "16", "--time", "0", "--words", misspelt]
    word_vectors.main([str(text), *options])
    near = re.search(rf"{misspelt} \(not in the text\): (.*)", capsys.readouterr().out)[1]
    assert set(near.split(", ")[:4]) == set(words[::8])


@pytest.mark.sweep
def test_in_one_pass_the_words_of_a_later_text_take_over_the_rows(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(one_pass, "CHUNK", 12_000)
    rng, files, saved = np.random.default_rng(0), [], tmp_path / "vectors"
    for name, num_lines in [("x", 40), ("y", 120)]:
        topics = [[name + topic + letter for letter in "abcdefg"] for topic in "pqrstuvw"]
        files.append(tmp_path / name)
        lines = (" ".join(rng.choice(topics[i % 8], 300)) for i in range(num_lines))
        files[-1].write_text("\n".join(lines))
    options = ["--one-pass", "--rows", "120", "--width", "16", "--words", "ypa", "--save"]
    word_vectors.main([*map(str, files), *options, str(saved)])

    output = capsys.readouterr().out
    assert "48,000 tokens; 112 words admitted, 56 evicted" in output
    assert set(re.search("ypa: (.*)", output)[1].split(", ")) == set(topics[0][1:])
    words = [line.split()[0] for line in saved.read_text().splitlines()[1:]]
    assert sorted(words) == sorted(np.ravel(topics))


@pytest.mark.parametrize(
    "options",
    ["--rows 99", "--plain-hashing", "--one-pass --subwords", "--one-pass --rows 64"],
)
def test_options_that_do_not_go_together_are_refused(options, capsys):
    with pytest.raises(SystemExit):
        word_vectors.main(options.split())
    assert "error: --" in capsys.readouterr().err


def test_one_pass_needs_enough_text_too(tmp_path):
    (tmp_path / "text").write_text("a few a few words")
    with pytest.raises(SystemExit, match="too little text: 5 tokens"):
        word_vectors.main([str(tmp_path / "text"), "--one-pass", "--rows", "99"])


def test_a_bag_has_the_word_and_its_n_grams():
    assert subwords.n_grams("où") == ["<où", "où>", "<où>"]
    known, unknown, long = subwords.bags_of(["où", "oùx", "x" * 99], ["a", "où"])
    assert (known[0], known[1]) == (1, unknown[0])
    assert [np.sum(x != subwords.NO_ROW) for x in (known, unknown, long)] == [4, 6, 48]


def test_the_default_text_is_the_standard_library():
    assert "assert" in corpus.split_words(next(corpus.standard_library_texts()))


RUSSIAN = "Съешь ещё этих мягких французских булок, да выпей чаю"


@pytest.mark.parametrize(("text", "encoding"), [(RUSSIAN, "cp1251"), (TEXT, "utf-16le")])
def test_an_encoding_that_is_given_is_used_without_a_word(tmp_path, capsys, text, encoding):
    (tmp_path / "text").write_bytes(text.encode(encoding))
    assert corpus.read_text(tmp_path / "text", encoding) == text
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("utf-8", "byte 0xd1 in position 0"), ("klingon", "unknown encoding"), ("cp1251", "9 tokens")],
)
def test_the_encoding_option_reaches_the_reader(tmp_path, encoding, message):
    (tmp_path / "text").write_bytes(RUSSIAN.encode("cp1251"))
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{message}[^\n]*$"):
        word_vectors.main([str(tmp_path / "text"), "--encoding", encoding, "--min-count", "1"])
