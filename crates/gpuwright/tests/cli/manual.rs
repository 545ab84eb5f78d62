//! The manual's pages hang together. `tests/cluster/manual.rs` runs their commands.

use gpuwright_testbed::manual::{Example, Page};

use super::*;

fn pages() -> Vec<PathBuf> {
    let folders = ["", "docs", "docs/guides", "docs/reference"];
    let files = folders.iter().flat_map(|folder| fs::read_dir(repository().join(folder)).unwrap());
    let paths = files.map(|file| file.unwrap().path().canonicalize().unwrap());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "md")).collect()
}

/// The file that a link on a page leads to, if that exists.
fn target(page: &Path, link: &str) -> Option<PathBuf> {
    match link.split('#').next()? {
        "" => Some(page.to_owned()),
        file => page.with_file_name(file).canonicalize().ok(),
    }
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for path in pages() {
        for link in Page::read(&path).unwrap().links.iter().filter(|link| !link.starts_with("https://")) {
            let has_anchor = |file: PathBuf| match link.split_once('#') {
                Some((_, anchor)) => Page::read(file).unwrap().has_anchor(anchor),
                None => true,
            };
            if !target(&path, link).is_some_and(has_anchor) {
                broken.push(format!("{}: {link}", path.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readme_links_to_every_page() {
    let readme = repository().join("README.md").canonicalize().unwrap();
    let links = Page::read(&readme).unwrap().links;
    let linked: Vec<_> = links.iter().filter_map(|link| target(&readme, link)).collect();
    let missing: Vec<_> =
        pages().into_iter().filter(|page| *page != readme && !linked.contains(page)).collect();
    assert!(missing.is_empty(), "{missing:#?}");
}

#[test]
fn output_that_differs_from_the_manuals_is_refused() {
    let example =
        Example { heading: String::new(), script: String::new(), expected: "a  b\n…GPU-…)\n".to_owned() };
    assert!(example.check("a b\nmore\n(GPU-1)\n").is_ok());
    for output in ["a b\n", "a b c\n(GPU-1)\n", "(GPU-1)\na b\n", "a b\n(GPU-1) \u{d7}\n"] {
        assert!(example.check(output).is_err(), "{output}");
    }
}
