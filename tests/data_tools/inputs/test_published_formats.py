"""Tables without a header, spreadsheets, archives and web pages, however they were saved."""

import datetime
import gzip
import io
import sys
import tarfile
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from warcio import StatusAndHeaders, WARCWriter

from data_tools.common.errors import InputError
from data_tools.common.storage import Store
from data_tools.inputs import archives
from tests.data_tools.converting import documents_in, read_jsonl, run

TEXTS = ['Café, au lait; it\'s "hot"', "Second text"]
PAGE = """<!DOCTYPE html>\n<html><head>{meta}<title>Title</title><script>var a;</script></head>
<body><nav><a href="/">Home</a></nav>
<main><h1>Café</h1>\n<p>One &amp;\ntwo – three.</p></main><footer>Legal</footer></body>"""
MAIN_TEXT = "Café\n\nOne & two – three."


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(name, content=None, **flags):
        if content is not None:
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        read.manifest = run(name, "out", **{"val_fraction": 0, "overwrite": True, "seq_len": 64} | flags)
        return documents_in("out", "train")

    return read


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def tarred(files, compression=""):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, content in files.items():
            member, data = tarfile.TarInfo(f"./{name}"), content.encode() if isinstance(content, str) else content
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def crawl(responses, is_gzipped=False):
    writer = WARCWriter(file := io.BytesIO(), gzip=is_gzipped)
    writer.write_record(writer.create_warcinfo_record("a.warc", {"software": "none"}))
    for status, headers, body in responses:
        http = StatusAndHeaders(status, list(headers.items()), protocol="HTTP/1.1") if status else None
        kind = "response" if status else "conversion"
        writer.write_record(
            writer.create_warc_record("http://example.org/", kind, io.BytesIO(body), len(body), http_headers=http)
        )
    return file.getvalue()


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r", "utf-16")])
@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("sst.TSV", '1\t"Café, au lait; it\'s ""hot"""\n\n0\tSecond text\n', {}),
        ("SMS", 'ham\tCafé, au lait; it\'s "hot"\nspam\tSecond text', {"format": "tsv", "no_quotes": True}),
        ("ag.csv", '"3","Café, au lait; it\'s ""hot""","More"\n,,\n"4","Second text","A, b"\n', {}),
        ("gnad.csv", "Web;'Café, au lait; it''s \"hot\"'\nSport;Second text\n", {"quote_char": "'"}),
        ("title.csv", 'My data,\n\na,"Café, au lait; it\'s ""hot"""\nb,Second text\n', {}),
        ("spaced.csv", 'Title\na, "Café, au lait; it\'s ""hot"""\nb, Second text\n', {}),
        ("excel.csv", 'sep=|\na|"Café, au lait; it\'s ""hot"""\nb|Second text\n', {}),
    ],
    ids=lambda value: ascii(value)[:10],
)
def test_a_table_without_a_header_has_numbered_columns(read, name, content, flags, newline, encoding):
    saved = content.replace("\n", newline).encode(encoding)
    assert read(name, saved, no_header=True, text_field="2", label_field="1", **flags) == TEXTS
    assert len(read.manifest.labels) == 2


def test_a_single_column_needs_no_number_and_a_header_taken_for_data_is_reported(read, notes):
    assert read("a.csv", '"a, b"\nc\n', no_header=True) == ["a, b", "c"]
    read("a.csv", "label,text\n1,a\n", no_header=True, text_field="2")
    assert "looks like a header" in notes.text
    assert read("a.tsv", "a, b\nc, d\n", no_header=True, text_field="1") == ["a, b", "c, d"]
    read("news.csv", "3,Title,Text\n2,More,Words\n", text_field="3")
    assert "If it is data, add --no-header" in notes.text


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.tsv", "good\tA warm, kind film\nbad\tLong\n", {}, "'good', 'A warm, kind film'.*--no-header"),
        ("a.tsv", "good\tA warm film\n", {"no_header": True}, "--text-field 2"),
        ("a.tsv", "good\tA warm film\n", {"no_header": True, "text_field": "0"}, "numbered from 1"),
        ("a.csv", "a,1\nb,2\nc\n", {"no_header": True, "text_field": "1"}, "line 3.*only 1"),
        ("a.csv", "a;b, c\nd;e, f\n", {"no_header": True, "text_field": "2"}, "--delimiter"),
        ("a.html", "%PDF-1.7\nabc", {}, "a PDF file"),
        ("a.csv", workbook(one=[["text"], ["a"]]), {}, "a zip archive"),
        ("a.csv", "a;'b; c'\nd;e\nf;g\n", {"no_header": True, "text_field": "2"}, "--quote-char"),
        ("a.csv", "text\na", {"quote_char": "''"}, "cannot quote"),
        ("a.jsonl", '{"text": "a"}', {"no_header": True}, "--no-header is for CSV"),
        ("a.xlsx", "text", {}, "cannot be read as a spreadsheet"),
        ("a.xlsx", workbook(one=[["a", "b"], [1, 2]]), {}, "sheet 'one'.*--text-field"),
        ("a.zip", zipped({"a.txt": "a"})[:-30], {}, "damaged"),
        ("a.zip", zipped({"a.py": "a"}), {}, "nothing to convert in a.zip"),
        ("a.zip", zipped({"in/a.jsonl": '{"text": "a"}\n{'}), {}, "a.zip/in/a.jsonl, line 2"),
        ("a.zip", zipped({"a.txt": "a"}), {"text_field": "a"}, "--text-field is for rows"),
        ("a.tar", tarred({"a.txt": "a", "b.txt": "b"})[:1024], {}, "cut short"),
        ("a.tar", tarred({"a.txt": "a" * 2000})[:1024], {}, "cut short"),
        ("a.tgz", tarred({"a.txt": "a"}, "gz")[:-10], {}, "cut short"),
        ("a.html", PAGE.format(meta="").encode("cp1252"), {}, "0xe9.*--encoding"),
        ("a.html", "<div>" * 3000, {}, "nest over"),
        ("a.wet", crawl([(None, {}, b"One page")])[:-8], {}, "record 2.*cut short"),
        ("a.wet", crawl([(None, {}, b"One\nmore\nwhole\npage")]).replace(b"e\n", b"e\r\n"), {}, "record 2.*line ends"),
        ("a.wet", "Some text", {}, "does not begin as a WARC record"),
        ("a.txt", crawl([(None, {}, b"One page")]), {}, "a WARC file.*suffix"),
        ("a.txt", "%PDF-1.7\nabc", {}, "a PDF file"),
        ("paper", "%PDF-1.7\nabc", {}, "a PDF file"),
        ("letter", zipped({"[Content_Types].xml": "", "a.txt": "a"}), {}, "office document"),
        ("a.rar", "abc", {}, "RAR"),
        ("wiki.xml.gz", gzip.compress(b"<mediawiki >"), {}, "is XML"),
        ("a.warc.wat", "WARC/1.0\r\n", {}, "WAT"),
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_what_cannot_be_read_is_named_with_its_cause(read, name, content, flags, message):
    with pytest.raises(InputError, match=message):
        read(name, content, **flags)


def test_spreadsheets_give_the_documents_of_their_csv(read, notes):
    untidy = [
        [],
        [None, "My export"],
        [],
        [None, " Label", "TEXT "],
        [None, 1.0, TEXTS[0]],
        [None, "", ""],
        [None, 0, 12],
    ]
    sheets = {
        "notes": [["Made by", "me"]],
        "a": untidy,
        "hidden": untidy,
        "b": [["content", "label"], [datetime.date(2020, 1, 2), True]],
    }
    assert read("a.XLSX", workbook(**sheets), label_field="label") == [TEXTS[0], "12", "2020-01-02"]
    assert read.manifest.labels == ["0", "1", "TRUE"]
    assert "'notes' is left out" in notes.text and "hidden sheet" in notes.text
    assert read(
        "a.xlsx",
        workbook(a=[[], [None, "b"], [None, "cd"]]),
        no_header=True,
        text_field="2",
        min_length=2,
        rejects="r.jsonl",
    ) == ["cd"]
    assert read_jsonl("r.jsonl") == [{"reason": "short", "file": "a.xlsx", "sheet": "a", "line": 2, "text": "b"}]


@pytest.mark.parametrize("held", [2**20, 7])
@pytest.mark.parametrize("name", ["a.ZIP", "a.tar", "a.tar.gz", "a.txz", "no-suffix"])
def test_an_archive_gives_the_documents_of_its_folder_and_is_not_unpacked(read, monkeypatch, name, held):
    monkeypatch.setattr(archives, "_HELD_BYTES", held)
    monkeypatch.setattr("data_tools.inputs.source.Source.scratch_file", None)
    pyarrow.parquet.write_table(pa.table({"text": ["four"]}), table := io.BytesIO())
    files = {
        "a/1.txt": "one\r\n".encode("utf-16"),
        "a/2.jsonl.gz": gzip.compress(b'{"text": "two"}'),
        "b.csv": "Title\ntext\nthree",
    }
    files |= {"c.parquet": table.getvalue(), "d.zip": zipped({"e.md": "five"}), "e.png": "", "__MACOSX/._b.csv": "\0"}
    compression = {"a.tar": "", "a.tar.gz": "gz", "a.txz": "xz"}.get(name)
    packed = zipped(dict(reversed(files.items()))) if compression is None else tarred(files, compression)
    assert read(name, packed) == ["one\n", "two", "three", "four", "five"]
    assert read.manifest.skipped_files == 2


def test_an_archive_in_a_store_is_read_in_place(read, s3, monkeypatch):
    monkeypatch.setattr(Store, "download", None)
    (Store(s3) / "a.zip").write(zipped({"a.txt": "one"}))
    assert read(f"{s3}/a.zip") == ["one"]
    (Store(s3) / "b.tgz").write(tarred({"b.txt": "two"}, "gz"))
    assert read(s3) == ["one", "two"]


def test_include_and_exclude_choose_in_folders_globs_and_archives(read, notes):
    for name in ["in/a.txt", "in/Drafts/b.txt", "in/c.old.txt", "in/x.xml"]:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(name[3:])
    Path("in/z.zip").write_bytes(zipped({"d.txt": "d", "drafts/e.txt": "e", "f.py": "f"}))
    assert read("in", exclude=["drafts/", "*.OLD.txt"]) == read("in", exclude="drafts,in/c*") == ["a.txt", "d"]
    assert read("in/**/*.txt", exclude=["drafts", "in"]) == ["a.txt", "c.old.txt"]
    assert "--exclude 'in' matches no file" in notes.text
    assert read("in", include="*.zip,*.py,*.xml") == ["x.xml", "f"]
    assert read(
        "train.zip", zipped({"a\\train.txt": "a", "test.txt": "b", "a\\.git\\train.txt": "c"}), include="train*"
    ) == ["a"]
    with pytest.raises(InputError, match="nothing to convert"):
        read("in/a.txt", exclude=["*.txt"])


@pytest.mark.parametrize(
    ("name", "meta", "encoding", "newline"),
    [
        ("a.html", "", "utf-8", "\n"),
        ("a.HTM", '<META http-equiv="Content-Type" content="text/html; CHARSET=ISO-8859-1">', "cp1252", "\r\n"),
        ("a.xhtml", '<meta charset="utf-8">', "utf-16", "\r"),
        ("saved-again.html", "<meta charset=iso-8859-1>", "utf-8", "\n"),
        ("a.html", '<!-- <meta charset="koi8-r"> --><script src="a.js"/><meta charset="cp1252">', "cp1252", "\n"),
        ("index", "<meta charset=utf-8>", "utf-8-sig", "\n"),
    ],
)
def test_a_page_becomes_its_main_text(read, name, meta, encoding, newline):
    assert read(name, PAGE.format(meta=meta).replace("\n", newline).encode(encoding)) == [MAIN_TEXT]


def test_a_section_is_not_dropped_for_its_heading_and_the_flag_yields_to_a_pages_encoding(read):
    page = '<meta charset="shift_jis"><div role="main"><section id="related-work"><p>①番</p></section></div>'
    assert read("a.html", page.encode("cp932"), encoding="cp1252") == ["①番"]


def test_a_page_that_only_claims_to_be_in_utf_16_is_read(read):
    assert read("a.html", "<meta charset=unicode><p>Saved by Word") == ["Saved by Word"]


def test_markup_is_kept_on_request(read):
    assert read("a.html", PAGE, format="text") == [PAGE]


@pytest.mark.parametrize(("name", "is_gzipped"), [("a.warc", False), ("a.WARC.gz", True), ("crawl", True)])
def test_a_crawl_gives_a_document_for_each_page(read, notes, name, is_gzipped):
    page, html = PAGE.format(meta=""), {"Content-Type": "text/html"}
    responses = [
        ("200 OK", html, page.encode()),
        ("404 Not Found", html, b"<p>Gone</p>"),
        (
            "200 OK",
            {"content-type": "TEXT/HTML; charset=windows-1252", "Content-Encoding": "gzip"},
            gzip.compress(page.encode("cp1252")),
        ),
        ("200 OK", {"Content-Type": "image/png"}, b"\x89PNG"),
        (None, {}, "WARC/1.0\r\nExtracted é".encode()),
    ]
    assert read(name, crawl(responses, is_gzipped)) == [MAIN_TEXT, MAIN_TEXT, "WARC/1.0\nExtracted é"]
    assert "no HTML or text: 2" in notes.text


def test_a_wet_file_may_be_typed_with_line_feeds_and_a_bom(read):
    typed = "".join(f"WARC/1.0\nwarc-type: conversion\ncontent-length: 3\n\n{text}\n\n\n" for text in ("one", "two"))
    assert read("a.wet", typed.encode("utf-8-sig")) == ["one", "two"]


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("a.html", "resiliparse.extract.html2text", "web"), ("a.ods", "python_calamine", "spreadsheets")],
)
def test_a_missing_extra_says_how_to_install_it(read, monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"pip install '.\[{extra}\]'"):
        read(name, "a", skip_bad=True)
