//! Reads the pages of the manual, so that tests can run their commands and follow their links.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

use crate::repository;

/// In an expected line, this stands for any text.
const ANY_TEXT: char = '…';

/// A block of `sh`. A block of `text` right after it shows what it prints.
pub struct Example {
    pub heading: String,
    pub script: String,
    pub expected: String,
}

#[derive(Default)]
pub struct Page {
    pub examples: Vec<Example>,
    pub links: Vec<String>,
    pub headings: Vec<String>,
}

impl Page {
    /// The path is relative to the repository's root.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = repository().join(path);
        let markdown =
            fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut page = Self::default();
        let mut text = String::new();
        let mut language = String::new();
        let mut follows_script = false;
        for event in Parser::new_ext(&markdown, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(name))) => {
                    language = name.into_string();
                    text.clear();
                }
                Event::Start(Tag::Paragraph) => follows_script = false,
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                Event::Text(part) | Event::Code(part) => text.push_str(&part),
                Event::End(TagEnd::Heading(_)) => page.headings.push(text.clone()),
                Event::End(TagEnd::CodeBlock) => {
                    if language == "sh" {
                        let heading = page.headings.last().cloned().unwrap_or_default();
                        page.examples.push(Example {
                            heading,
                            script: text.clone(),
                            expected: String::new(),
                        });
                    } else if language == "text"
                        && follows_script
                        && let Some(example) = page.examples.last_mut()
                    {
                        example.expected.clone_from(&text);
                    }
                    follows_script = language == "sh";
                }
                _ => {}
            }
        }
        Ok(page)
    }

    /// The first example under that heading.
    pub fn example(&self, heading: &str) -> Result<&Example> {
        let found = self.examples.iter().find(|example| example.heading == heading);
        found.with_context(|| format!("there are no commands under the heading {heading:?}"))
    }

    /// Whether a link to `#anchor` leads to a heading, by GitHub's rules.
    pub fn has_anchor(&self, anchor: &str) -> bool {
        let is_kept = |letter: &char| letter.is_alphanumeric() || matches!(letter, '-' | '_');
        self.headings.iter().any(|heading| {
            heading.to_lowercase().replace(' ', "-").chars().filter(is_kept).eq(anchor.chars())
        })
    }
}

impl Example {
    /// Fails unless the output has each expected line, in their order. Runs of spaces count as one.
    pub fn check(&self, output: &str) -> Result<()> {
        let mut printed = output.lines().map(with_single_spaces);
        for expected in self.expected.lines().map(with_single_spaces).filter(|line| !line.is_empty()) {
            ensure!(
                printed.any(|line| matches(&expected, &line)),
                "the manual shows {expected:?} after\n{}but the output is\n{output}",
                self.script
            );
        }
        Ok(())
    }
}

fn with_single_spaces(line: &str) -> String {
    line.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn matches(pattern: &str, line: &str) -> bool {
    let Some((start, rest_of_pattern)) = pattern.split_once(ANY_TEXT) else { return pattern == line };
    let Some(rest) = line.strip_prefix(start) else { return false };
    (0..=rest.len()).filter_map(|skipped| rest.get(skipped..)).any(|end| matches(rest_of_pattern, end))
}
