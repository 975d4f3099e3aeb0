"""Files that are not UTF-8."""

import pytest

import instrlens as il
from instrlens.studies.config import read_config

pytestmark = pytest.mark.filterwarnings("error")

HEADER = "base,source,base_answer,source_answer\r\n"
ENGLISH = "Name the capital of Italy.,Name the language of Italy.,Rome,Italian\r\n"
CODE_PAGES = [
    ("cp1250", "Przetłumacz słowo książka na język angielski"),
    ("cp1250", "Podaj stolicę państwa"),
    ("cp1250", "Přelož slovo kočka"),
    ("cp1254", "Doğru cevabı seç ve kısa bir yanıt yaz"),
    ("cp1254", "İstanbul hangi ülkede"),
    ("cp1252", "Say café"),
    ("cp1252", "It’s a “test”"),
    ("cp1252", "It costs 5 €"),
    ("cp1252", "Größe der Straße"),
    ("cp1252", "¿Dónde está el niño?"),
    ("cp1252", "Où est la crème brûlée"),
    ("cp1252", "São Paulo não é"),
    ("mac_roman", "Où est la crème brûlée"),
    ("cp1251", "Назови столицу"),
    ("cp1253", "Μετάφρασε τη λέξη γάτα"),
    ("cp1255", "תרגם את המילה חתול"),
    ("cp932", "雪は何色ですか"),
    ("cp932", "この単語を翻訳して"),
    ("gb18030", "把这个词翻译成法语"),
    ("cp949", "이 단어를 번역하세요"),
    ("cp950", "把這個詞翻譯成法語"),
]


def table(text, english_rows=0):
    return f"{HEADER}{ENGLISH * english_rows}{text} a,{text} b,x,y\r\n"


def last_base(folder, data, **options):
    (folder / "p.csv").write_bytes(data)
    return il.datasets.read(folder / "p.csv", **options)[-1].base.removesuffix(" [INSTR]a[/INSTR]")


@pytest.mark.parametrize("english_rows", [0, 30])
@pytest.mark.parametrize(("encoding", "text"), CODE_PAGES)
def test_a_code_page_is_refused_until_it_is_named(tmp_path, encoding, text, english_rows):
    data = table(text, english_rows).encode(encoding)
    message = f"line {english_rows + 2}: this is not UTF-8.*encoding=.*{encoding}"
    with pytest.raises(il.InputError, match=message):
        last_base(tmp_path, data)
    assert last_base(tmp_path, data, encoding=encoding) == text


@pytest.mark.parametrize("line_end", ["\n", "\r", "\r\n"])
def test_the_line_is_counted_under_any_line_end(tmp_path, line_end):
    with pytest.raises(il.InputError, match="line 4002: "):
        last_base(tmp_path, table("Say café", 4000).replace("\r\n", line_end).encode("mac_roman"))


def test_a_study_file_is_not_offered_an_option_that_it_lacks(tmp_path):
    (tmp_path / "s.toml").write_bytes('seed = 1\nname = "Łódź"'.encode("cp1250"))
    with pytest.raises(il.InputError, match=r"line 2: this is not UTF-8 text\. Save it as UTF-8\.$"):
        read_config(tmp_path / "s.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "text", ["Say", "Назови столицу", "把上面这个词翻译成法语" * 20, "é <meta charset=cp1251>"]
)
def test_unicode_needs_no_guess(tmp_path, encoding, text):
    assert last_base(tmp_path, table(text).encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("damage", [b"caf\xe9 a,b,x,y\r\n", "a,b,x,猫".encode()[:-1]])
def test_damaged_utf8_is_refused(tmp_path, encoding, damage):
    with pytest.raises(il.InputError, match="line 3: this is not UTF-8"):
        last_base(tmp_path, table("déjà vu").encode(encoding) + damage)


@pytest.mark.parametrize("data", [b"\xef\xbb\xbfa,b\ncaf\xe9,cr\xe8me\n", "a,b\né,猫".encode()[:-1]])
def test_damaged_utf8_with_little_else_to_show_for_it_is_refused(tmp_path, data):
    with pytest.raises(il.InputError, match="line 2: this is not UTF-8"):
        last_base(tmp_path, data)
