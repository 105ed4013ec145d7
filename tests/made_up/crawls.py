"""Generated web pages, and WET files of them."""

import gzip
import json
import random

from tests import made_up

BOILERPLATE = ["Home | News | Contact", "All rights are reserved by the owner of this site."]


def sentence(chance):
    words = [word for _ in range(2) for word in made_up.sentence(chance)[0][:-1]]
    return f"It is said that {' '.join(words)} in the year {chance.randrange(10**4)}."


def pages(count, seed=0):
    """Pairs of URL and text. Some URLs, and some paragraphs, come more than once."""
    chance = random.Random(seed)
    common = [" ".join(sentence(chance) for _ in range(4)) for _ in range(20)]
    for _ in range(count):
        own = [" ".join(sentence(chance) for _ in range(3)) for _ in range(chance.randrange(5))]
        site = chance.choice(["news.example", "blog.example", "shop.example"])
        url = f"https://www.{site}/{chance.randrange(4 * count)}"
        yield url, "\n".join([BOILERPLATE[0], *own, chance.choice(common), BOILERPLATE[1]])


def record(url, text, date="2019-04-20T10:00:00Z", kind="conversion"):
    content = text.encode() if isinstance(text, str) else text
    header = (
        f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: {url}\r\nWARC-Date: {date}\r\n"
        f"Content-Type: text/plain\r\nContent-Length: {len(content)}\r\n\r\n"
    )
    return header.encode() + content + b"\r\n\r\n"


def write_wet(file, pages):
    """As Common Crawl does: each record is a gzip member."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(b"".join(gzip.compress(record(*page), 1) for page in pages))
    return file


def write_crawl(folder):
    """A crawl, and the lists that the docs name."""
    crawled = list(pages(300))
    write_wet(folder / "crawl/00.warc.wet.gz", crawled)
    (folder / "bad_words.txt").write_text("cruel horse\n")
    (folder / "domains.txt").write_text("news.example\n")
    (folder / "urls.txt").write_text("".join(f"{url}\n" for url, _ in crawled[::2]))


def written(folder, split="*"):
    shards = sorted(folder.glob(f"c4-{split}.*.jsonl.gz"))
    return [
        json.loads(line)
        for shard in shards
        for line in gzip.decompress(shard.read_bytes()).splitlines()
    ]
