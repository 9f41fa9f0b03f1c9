//! The tokenizer for templates such as `{date}/{name}`.
//!
//! A field starts at `{` and ends at the next `}`. There is no escape syntax, and a `}` outside a field is literal
//! text. The caller decides which field names are valid.

/// One token of a template.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TemplateToken<'a> {
    /// Text outside braces. It is never empty.
    Literal(&'a str),
    /// The text between `{` and `}`, such as `name` or `date:%Y`.
    Field(&'a str),
}

/// A syntax error in a template.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TemplateError {
    /// A `{` has no `}` after it.
    #[error("the {{ at byte {offset} of template {template:?} is never closed")]
    UnclosedField {
        /// The complete template.
        template: String,
        /// The byte offset of the `{`.
        offset: usize,
    },
}

/// Splits `template` into literal text and fields.
pub fn tokenize_template(template: &str) -> Result<Vec<TemplateToken<'_>>, TemplateError> {
    let mut tokens = Vec::new();
    let mut remaining_text = template;
    while let Some((literal, after_brace)) = remaining_text.split_once('{') {
        let Some((field, after_field)) = after_brace.split_once('}') else {
            let offset = template.len() - after_brace.len() - 1;
            return Err(TemplateError::UnclosedField { template: template.into(), offset });
        };
        if !literal.is_empty() {
            tokens.push(TemplateToken::Literal(literal));
        }
        tokens.push(TemplateToken::Field(field));
        remaining_text = after_field;
    }
    if !remaining_text.is_empty() {
        tokens.push(TemplateToken::Literal(remaining_text));
    }
    Ok(tokens)
}

/// Replaces each field of `template` for which `get_value` returns a value.
///
/// Other fields and unmatched braces are copied to the result as literal text.
pub fn replace_template_fields(template: &str, mut get_value: impl FnMut(&str) -> Option<String>) -> String {
    // Every `{` before the last `}` is closed, so tokenizing that part cannot fail.
    let (closed_part, trailing_text) = template.split_at(template.rfind('}').map_or(0, |offset| offset + 1));
    let mut output = String::with_capacity(template.len());
    for token in tokenize_template(closed_part).expect("every field is closed") {
        match token {
            TemplateToken::Literal(text) => output.push_str(text),
            TemplateToken::Field(field) => {
                // In `{a{date}`, the first brace is unmatched and the field name is `date`.
                let name_start = field.rfind('{').map_or(0, |offset| offset + 1);
                match get_value(&field[name_start..]) {
                    Some(value) => output.extend([&format!("{{{field}")[..name_start], &value]),
                    None => output.extend(["{", field, "}"]),
                }
            }
        }
    }
    output + trailing_text
}

#[cfg(test)]
mod tests {
    use super::TemplateToken::{Field, Literal};
    use super::*;

    #[test]
    fn template_is_split_into_literals_and_fields() {
        let tokens = tokenize_template("{a}{date:%Y/%m}é}/{}").unwrap();
        assert_eq!(tokens, [Field("a"), Field("date:%Y/%m"), Literal("é}/"), Field("")]);
        assert_eq!(tokenize_template("text").unwrap(), [Literal("text")]);
        assert_eq!(tokenize_template("").unwrap(), []);
    }

    #[test]
    fn unclosed_field_is_an_error_with_its_offset() {
        let error = tokenize_template("{a}/{b").unwrap_err();
        assert_eq!(error, TemplateError::UnclosedField { template: "{a}/{b".into(), offset: 4 });
        assert_eq!(error.to_string(), r#"the { at byte 4 of template "{a}/{b" is never closed"#);
    }

    #[test]
    fn unknown_fields_and_unmatched_braces_stay_literal() {
        for template in ["{date}/{other}-{date}", "{{date}}", "a{b{date}{", "}{date", "{x{y}", ""] {
            let actual = replace_template_fields(template, |name| (name == "date").then(|| "2026".into()));
            assert_eq!(actual, template.replace("{date}", "2026"));
        }
    }
}
