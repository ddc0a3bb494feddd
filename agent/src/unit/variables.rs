//! systemd's `$` rules for a command line.

use std::collections::BTreeMap;

/// A word `$NAME` becomes the words of that variable, `${NAME}` anywhere becomes its text, and `$$`
/// becomes `$`. The program is left as it is.
pub fn expand(argv: &[String], variables: &BTreeMap<String, String>) -> Vec<String> {
    let value = |name: &str| variables.get(name).map_or("", String::as_str);
    let arguments = argv.iter().skip(1).flat_map(|word| match word.strip_prefix('$') {
        Some(name) if !name.starts_with(['{', '$']) => split(value(name)),
        _ => vec![substitute(word, value)],
    });
    argv.iter().take(1).cloned().chain(arguments).collect()
}

/// An upper bound on the bytes that `expand` adds. A few references to a long value can make it huge.
pub fn growth(argv: &[String], variables: &BTreeMap<String, String>) -> usize {
    let growth_by = |(name, value): (&String, &String)| {
        let (alone, braced) = (format!("${name}"), format!("${{{name}}}"));
        let uses = argv.iter().map(|word| word.matches(&braced).count() + usize::from(*word == alone));
        uses.sum::<usize>().saturating_mul(value.len())
    };
    variables.iter().map(growth_by).fold(0, usize::saturating_add)
}

/// The inverse of `expand`: escapes each `$` in the arguments.
pub fn escape(argv: Vec<String>) -> Vec<String> {
    let mut words = argv.into_iter();
    words.next().into_iter().chain(words.map(|word| word.replace('$', "$$"))).collect()
}

pub fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn substitute<'a>(mut word: &str, value: impl Fn(&str) -> &'a str) -> String {
    let mut text = String::new();
    while let Some((before, after)) = word.split_once('$') {
        text += before;
        let end = after.strip_prefix('{').map(|_| after.find(['}', ':']).unwrap_or(after.len()));
        word = match end.map(|end| after.split_at(end)) {
            Some((name, rest)) if rest.starts_with('}') => {
                text += value(&name[1..]);
                &rest[1..]
            }
            Some((unsupported, rest)) => {
                text.extend(["$", unsupported]);
                rest
            }
            None => {
                text.push('$');
                after.strip_prefix('$').unwrap_or(after)
            }
        };
    }
    text + word
}

/// Splits at white space outside quotes. A quote that is not closed ends with the text.
fn split(value: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut quote = None;
    let mut characters = value.chars();
    while let Some(character) = characters.next() {
        match character {
            '\\' => word.get_or_insert_default().extend(characters.next()),
            '\'' | '"' if quote.is_none_or(|open| open == character) => {
                quote = quote.xor(Some(character));
                word.get_or_insert_default();
            }
            ' ' | '\t' | '\n' | '\r' if quote.is_none() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(character),
        }
    }
    words.extend(word);
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_a_reference_is_expanded_once() {
        let variables =
            [("A", "1 'x y'"), ("B", "${A}")].map(|(name, value)| (name.into(), value.into())).into();
        let argv =
            ["$A", "$A", "-${A}-", "-$A", "$NONE", "${NONE}", "$$A", "${B}", "${A:-z}", "${A", "$", "a$"];
        assert_eq!(
            expand(&argv.map(String::from), &variables),
            ["$A", "1", "x y", "-1 'x y'-", "-$A", "", "$A", "${A}", "${A:-z}", "${A", "a$"]
        );
    }
}
