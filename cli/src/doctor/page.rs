//! Lays out text for a terminal, and words counts and lists so that they stay short.

use std::collections::BTreeSet;

/// No list is longer. `--json` has the rest.
pub const MOST_LISTED: usize = 8;

#[derive(Default)]
pub struct Page(String);

impl Page {
    pub fn into_text(self) -> String {
        self.0
    }

    /// Names and settings are anybody's text, which must not move the cursor or start a line.
    pub fn line(&mut self, line: impl AsRef<str>) {
        for character in line.as_ref().trim_end().chars() {
            match character.is_control() {
                true => self.0.extend(character.escape_default()),
                false => self.0.push(character),
            }
        }
        self.0.push('\n');
    }

    pub fn heading(&mut self, heading: impl AsRef<str>) {
        if !self.0.is_empty() {
            self.line("");
        }
        self.line(heading);
    }

    pub fn facts(&mut self, subject: &str, facts: impl IntoIterator<Item = String>) {
        for (index, fact) in facts.into_iter().enumerate() {
            self.line(format!("  {:9}{fact}", if index == 0 { subject } else { "" }));
        }
    }

    /// Shows the first `items`, and counts the rest.
    pub fn some<T>(&mut self, items: &[T], noun: &str, mut show: impl FnMut(&mut Self, &T)) {
        items.iter().take(MOST_LISTED).for_each(|item| show(self, item));
        if items.len() > MOST_LISTED {
            self.line(format!("  and {} more, which --json has", count(items.len() - MOST_LISTED, noun)));
        }
    }
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn list(items: impl IntoIterator<Item: ToString>) -> String {
    let mut items = items.into_iter();
    let first: Vec<_> = items.by_ref().take(MOST_LISTED).map(|item| item.to_string()).collect();
    match items.count() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

/// As in "0-3, 8".
pub fn runs(numbers: impl Iterator<Item = usize>) -> String {
    let numbers = Vec::from_iter(BTreeSet::from_iter(numbers));
    list(numbers.chunk_by(|low, high| low + 1 == *high).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    }))
}

pub fn ranks(ranks: impl Iterator<Item = usize>) -> Option<String> {
    match Vec::from_iter(ranks)[..] {
        [] => None,
        [only] => Some(format!("rank {only}")),
        ref several => Some(format!("ranks {}", runs(several.iter().copied()))),
    }
}
