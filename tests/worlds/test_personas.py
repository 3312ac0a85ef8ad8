"""Personas files, as people save them."""

import pytest

from townsim import UsageError
from townsim.worlds.town import load_personas

CLEAN = 'name,job,money,age\nJosé Müller,baker,1200,34\nHélène,"pilot, retired",0,71\n'
PERSONAS = [
    {"name": "José Müller", "job": "baker", "money": 1200, "age": "34"},
    {"name": "Hélène", "job": "pilot, retired", "money": 0, "age": "71"},
]


@pytest.fixture
def load(tmp_path):
    def load(content, name="people.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_personas(path, **options)

    return load


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_the_encoding_makes_no_difference(load, encoding):
    assert load(CLEAN.encode(encoding)) == PERSONAS


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "name,job\nNiccolò,barbiere\nSøren,smed"),
        ("cp1250", "imię,zawód\nŁukasz Żółć,piekarz\nMałgorzata,nauczycielka"),
        ("cp1257", "name,job\nJānis Bērziņš,maiznieks\nLīga Kalniņa,skolotāja"),
        ("cp1251", "Имя,Профессия\nИван,пекарь\nМария,учитель"),
        ("cp1256", "name,job\nمحمد,خباز\nفاطمة,معلمة"),
        ("cp932", "名前,職業\n田中太郎,パン屋\n佐藤花子,先生"),
        ("gbk", "姓名,职业\n王伟,面包师\n李娜,老师"),
        ("cp949", "이름,직업\n김민수,제빵사\n이영희,교사"),
    ],
)
def test_other_languages_are_read_in_their_windows_code_pages(load, encoding, text):
    rows = [line.split(",") for line in text.splitlines()[1:]]
    assert load(text.encode(encoding)) == [{"name": name, "job": job} for name, job in rows]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",,\n,,,,,\n\n"),
        CLEAN.replace("name,job,money", " NAME , Occupation,Money (€)"),
        "Names\nMade in May, by hand\n\n" + CLEAN,
        CLEAN + "Total,,1200,105\n",
        f"```csv\n{CLEAN}```\n",
        "sep=;\nname;job;money;age\nJosé Müller;baker;1.200,00 €;34\nHélène;pilot, retired;0;71",
        "name\tjob\tmoney\tage\nJosé Müller\tbaker\t$1,200\t34\nHélène\tpilot, retired\t0.0\t71",
    ],
)
def test_the_layout_makes_no_difference(load, text):
    assert load(text) == PERSONAS


def test_a_guessed_code_page_is_named_and_can_be_overruled(load, caplog):
    polish = "imię,zawód\nŁukasz Żółć,piekarz\nMałgorzata,nauczycielka"
    assert (
        load(polish)
        == load(polish.encode("cp1250"), encoding="cp1250")
        == [
            {"name": "Łukasz Żółć", "job": "piekarz"},
            {"name": "Małgorzata", "job": "nauczycielka"},
        ]
    )
    assert not caplog.text
    load(CLEAN.encode("cp1252"))
    assert "people.csv is not UTF-8, and was read as windows-1252" in caplog.text


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("ascii", "line 2: this is not ascii"), ("ansi-x", "not an encoding"), (8, "not an encoding")],
)
def test_a_wrong_encoding_is_refused(load, encoding, message):
    with pytest.raises(UsageError, match=message):
        load(CLEAN, encoding=encoding)


def test_the_whole_file_decides_its_encoding(load):
    rows = "".join(f"Resident {n},{'x' * 1000}\n" for n in range(300))
    assert load(f"name,about\n{rows}Zoë,last\n")[-1]["name"] == "Zoë"


def test_only_a_name_is_needed(load):
    assert load("name\nAda\nBo\n") == [{"name": "Ada"}, {"name": "Bo"}]
    assert load("First name,Surname,job\nAda,Lund\n") == [{"name": "Ada Lund"}]


def test_no_column_is_lost(load):
    [persona] = load('name,about,pet,pet,\nAda,"One.\r\nTwo.",cat,dog,tall\n')
    assert list(persona.values()) == ["Ada", "One.\nTwo.", "cat", "dog", "tall"]


@pytest.mark.parametrize(
    "text",
    [
        'title = "Cast"\n[[residents]]\nName = "Ada"\nmoney = 5\nlikes = ["tea", "maps"]',
        '[residents.Ada]\nmoney = 5.0\nlikes = "tea, maps"',
        '\ufeff[Ada]\ncoins = "5"\nlikes = "tea, maps"',
    ],
)
def test_toml_takes_a_list_of_tables_or_tables_by_name(load, text):
    assert load(text, "people.toml") == [{"name": "Ada", "money": 5, "likes": "tea, maps"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('name,about\nAda,"a\nb"\n ada ,c\n', "line 4: 'ada' is already the name at line 2"),
        ("name,job\nAda,baker\n,fisher\n", "line 3: the name is missing"),
        ("name,money\nAda,lots\n", "line 2: money must be a whole number .* not 'lots'"),
        ("name,money\nAda,-3\n", "line 2: money must be"),
        ("name,money\nAda,2.5\n", "line 2: money must be"),
        ("name,money\nAda,1.200\n", "line 2: money '1.200' can be read in two ways"),
        ("name,about\nAda,tall, kind\n", "line 2: there are more values than headings"),
        ('name,about\nAda,"tall\nBo,kind\n', "line 2: .* Check the quotes"),
        (f"name,about\nAda,{'x' * 10_001}\n", "line 2: this persona is longer than 10,000"),
        ("Ada,baker\n", 'line 1: no column is headed "name"'),
        ("name,job\n", "it lists no one"),
        ("", "it lists no one"),
        (b"PK\x03\x04", "it is a workbook"),
        ("name\n田中太郎\n".encode() + b"Zo\xeb\n", "line 3: this is not utf-8"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_bad_csv_names_the_file_the_line_and_the_cause(load, content, message):
    with pytest.raises(UsageError, match=f"people.csv: {message}"):
        load(content)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[r]]\nname = "Ada"\n\n[[r]]\njob = "baker"', "line 4: the name is missing"),
        ("[Ada]\nmoney = true", "line 1: money must be"),
        ("[Ada]\njob = baker", "not valid TOML.*line 2"),
        ("a = " + "[" * 5000, "nested too deeply"),
    ],
    ids=["name", "money", "syntax", "nesting"],
)
def test_bad_toml_names_the_file_the_line_and_the_cause(load, text, message):
    with pytest.raises(UsageError, match=f"people.toml: .*{message}"):
        load(text, "people.toml")


def test_an_oversized_or_missing_file_is_refused(load, tmp_path):
    with pytest.raises(UsageError, match="people.csv: it is larger than 20 MB"):
        load(b"x" * 20_000_001)
    with pytest.raises(UsageError, match="nobody.csv: it cannot be read: No such file"):
        load_personas(tmp_path / "nobody.csv")
