"""From a web crawl to a corpus, by the rules of C4 (Raffel et al. 2020, section 2.2)."""
