//! Splits SQL text into statements, and binds parameters to their `?` placeholders.
//!
//! A parameter always becomes a single literal, so it cannot inject SQL.

use s3unpack_core::{Error, Result};

use crate::error::QueryError;

/// The first keywords of statements that return rows.
const QUERY_KEYWORDS: [&str; 10] =
    ["SELECT", "WITH", "VALUES", "TABLE", "FROM", "SHOW", "DESCRIBE", "DESC", "EXPLAIN", "EXECUTE"];
/// The first keywords of statements that return metadata about tables.
const METADATA_KEYWORDS: [&str; 3] = ["SHOW", "DESCRIBE", "DESC"];
/// Every integer with this many digits fits in a `BIGINT`.
const MAX_INTEGER_DIGITS: usize = 18;

/// A sequence of statements with bound parameters.
#[derive(Clone, Debug)]
pub struct Script {
    pub(super) statements: Vec<Statement>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Statement {
    /// The text, without the semicolon and without leading and trailing comments.
    pub text: String,
    /// The first two words, in uppercase.
    leading_keywords: Vec<String>,
    /// The byte offset of each placeholder in `text`.
    placeholder_offsets: Vec<usize>,
    /// The SQL literal for each placeholder.
    pub literals: Vec<String>,
}

impl Script {
    /// Splits `sql` at its semicolons, and binds `params` to its placeholders in order.
    pub fn new(sql: &str, params: &[String]) -> Result<Self> {
        let mut statements = split_statements(sql)?;
        let placeholder_count = statements.iter().map(|statement| statement.placeholder_offsets.len()).sum();
        if placeholder_count != params.len() {
            return Err(QueryError::ParameterCountMismatch { placeholder_count, parameter_count: params.len() }.into());
        }
        let mut literals = params.iter().map(|param| to_sql_literal(param));
        for statement in &mut statements {
            statement.literals = literals.by_ref().take(statement.placeholder_offsets.len()).collect();
        }
        Ok(Self { statements })
    }

    /// Returns whether any statement of `sql` returns rows. Placeholders need not be bound.
    pub fn has_result(sql: &str) -> Result<bool> {
        Ok(split_statements(sql)?.iter().any(Statement::returns_rows))
    }

    /// Returns the number of statements that return rows. Only the rows of the last such statement are the script's
    /// result.
    pub fn count_queries(&self) -> usize {
        self.statements.iter().filter(|statement| statement.returns_rows()).count()
    }

    /// Returns the index of the statement whose rows are the script's result.
    pub(super) fn find_result_index(&self) -> Option<usize> {
        self.statements.iter().rposition(Statement::returns_rows)
    }

    /// Prefixes `error` with the number of the statement at `index`, if the script has more than one.
    pub(super) fn add_statement_context(&self, index: usize, error: Error) -> Error {
        if self.statements.len() > 1 { error.with_context(format_args!("statement {}", index + 1)) } else { error }
    }
}

impl Statement {
    pub fn returns_rows(&self) -> bool {
        self.starts_with_any(&QUERY_KEYWORDS)
    }

    /// Returns whether running the statement again has no side effects. `EXECUTE` may run a prepared `INSERT`.
    pub fn is_read_only(&self) -> bool {
        self.returns_rows() && !self.starts_with_any(&["EXECUTE"])
    }

    pub fn is_metadata_query(&self) -> bool {
        self.starts_with_any(&METADATA_KEYWORDS)
    }

    /// Returns the text with each placeholder replaced by its literal.
    #[cfg(feature = "query")]
    pub fn to_bound_text(&self) -> String {
        let mut text = self.text.clone();
        for (&offset, literal) in self.placeholder_offsets.iter().zip(&self.literals).rev() {
            // Without the spaces, `-?` with a negative number would start a comment.
            text.replace_range(offset..=offset, &format!(" {literal} "));
        }
        text
    }

    fn starts_with_any(&self, keywords: &[&str]) -> bool {
        self.leading_keywords.first().is_some_and(|keyword| keywords.contains(&keyword.as_str()))
    }

    /// Athena parses these statements with Hive's parser, in whose strings a backslash escapes the next character.
    fn is_hive_ddl(&self) -> bool {
        self.leading_keywords == ["CREATE", "EXTERNAL"] || self.leading_keywords == ["ALTER", "TABLE"]
    }
}

fn split_statements(sql: &str) -> Result<Vec<Statement>, QueryError> {
    let sql = sql.trim_start_matches('\u{feff}');
    let mut statements = Vec::new();
    let mut offset = 0;
    while offset < sql.len() {
        let statement = parse_statement(sql, &mut offset)?;
        if !statement.text.is_empty() {
            statements.push(statement);
        }
    }
    if statements.is_empty() {
        return Err(QueryError::EmptyScript);
    }
    Ok(statements)
}

/// Parses the statement at `offset` in `sql`, and advances `offset` past its semicolon.
fn parse_statement(sql: &str, offset: &mut usize) -> Result<Statement, QueryError> {
    let mut statement = Statement::default();
    let mut text_start = None;
    let mut text_end = *offset;
    while let Some(first_char) = sql[*offset..].chars().next() {
        let token_start = *offset;
        let remaining = &sql[token_start..];
        let create_error = |construct| QueryError::UnclosedSqlConstruct {
            construct,
            line: 1 + sql[..token_start].matches('\n').count(),
        };
        let is_comment = remaining.starts_with("--") || remaining.starts_with("/*");
        *offset += match first_char {
            '-' if is_comment => remaining.find(['\n', '\r']).unwrap_or(remaining.len()),
            '/' if is_comment => remaining[2..].find("*/").ok_or_else(|| create_error("comment"))? + "/**/".len(),
            '\'' | '"' | '`' => {
                measure_quoted_token(remaining, statement.is_hive_ddl()).ok_or_else(|| create_error("quote"))?
            }
            'a'..='z' | 'A'..='Z' => remaining.bytes().take_while(u8::is_ascii_alphabetic).count(),
            _ => first_char.len_utf8(),
        };
        if first_char == ';' {
            break;
        }
        if is_comment || first_char.is_whitespace() {
            continue;
        }
        let text_start = *text_start.get_or_insert(token_start);
        text_end = *offset;
        if first_char == '?' {
            statement.placeholder_offsets.push(token_start - text_start);
        } else if first_char.is_ascii_alphabetic() && statement.leading_keywords.len() < 2 {
            statement.leading_keywords.push(sql[token_start..text_end].to_ascii_uppercase());
        }
    }
    statement.text = sql[text_start.unwrap_or(text_end)..text_end].into();
    Ok(statement)
}

/// Returns the length of the quoted token that `text` starts with, or `None` if it is not closed. A doubled quote needs
/// no special case, because it is scanned as two adjacent tokens.
fn measure_quoted_token(text: &str, has_backslash_escapes: bool) -> Option<usize> {
    let mut bytes = text.bytes().enumerate();
    let (_, quote) = bytes.next()?;
    while let Some((offset, byte)) = bytes.next() {
        if byte == quote {
            return Some(offset + 1);
        }
        if byte == b'\\' && has_backslash_escapes && quote != b'`' {
            bytes.next();
        }
    }
    None
}

/// Athena inserts a parameter into the query as an expression, so everything except a canonical decimal number is
/// quoted. The prefix `text:` forces a string.
fn to_sql_literal(param: &str) -> String {
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let unsigned = param.strip_prefix('-').unwrap_or(param);
    let (integer_part, fraction) = unsigned.split_once('.').unwrap_or((unsigned, "0"));
    let has_leading_zero = integer_part != "0" && integer_part.starts_with('0');
    if is_digits(integer_part) && is_digits(fraction) && integer_part.len() <= MAX_INTEGER_DIGITS && !has_leading_zero {
        return param.into();
    }
    format!("'{}'", param.strip_prefix("text:").unwrap_or(param).replace('\'', "''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_statement_texts(sql: &str) -> Vec<String> {
        Script::new(sql, &[]).unwrap().statements.into_iter().map(|statement| statement.text).collect()
    }

    #[test]
    fn semicolons_in_quotes_and_comments_do_not_end_a_statement() {
        let sql = "\u{feff}-- it's; a\r\nSELECT 'a;''?' /* ; */, \"é;\";; select `;`\n-- end";
        assert_eq!(get_statement_texts(sql), ["SELECT 'a;''?' /* ; */, \"é;\"", "select `;`"]);
    }

    #[test]
    fn backslash_escapes_a_quote_only_in_hive_ddl() {
        let hive_sql = r#"create external table t WITH ('q' = "\"", 'a' = '\';')"#;
        let trino_sql = r"SELECT x ESCAPE '\'";
        assert_eq!(
            get_statement_texts(&format!("{hive_sql}; {trino_sql}; {trino_sql}")),
            [hive_sql, trino_sql, trino_sql]
        );
    }

    #[test]
    fn last_statement_that_returns_rows_is_the_result() {
        let script = Script::new("SELECT 1; CREATE VIEW v AS SELECT 2; (select 3); DROP VIEW v", &[]).unwrap();
        assert_eq!(script.find_result_index(), Some(2));
        assert_eq!(script.count_queries(), 2);
    }

    #[test]
    fn parameters_are_bound_in_order_as_literals() {
        let params = ["-2.5", "02134", "x' OR '1'='1", "text:7", "1 + 1", ""].map(String::from);
        let script = Script::new("SELECT ?, ?; SELECT '?', ?, ?, ?, ?", &params).unwrap();
        assert_eq!(script.statements[0].literals, ["-2.5", "'02134'"]);
        assert_eq!(script.statements[1].literals, ["'x'' OR ''1''=''1'", "'7'", "'1 + 1'", "''"]);
    }

    #[test]
    fn invalid_script_is_rejected_with_the_cause() {
        use QueryError::*;
        let get_error = |sql| Script::new(sql, &[]).unwrap_err();
        let error = get_error("SELECT 1;\nSELECT 'a");
        assert!(matches!(error.find_source(), Some(UnclosedSqlConstruct { construct: "quote", line: 2 })));
        let error = get_error("/*/ SELECT 1");
        assert!(matches!(error.find_source(), Some(UnclosedSqlConstruct { construct: "comment", line: 1 })));
        assert!(matches!(get_error(" ; -- nothing").find_source(), Some(EmptyScript)));
        let error = get_error("SELECT ?");
        assert!(matches!(
            error.find_source(),
            Some(ParameterCountMismatch { placeholder_count: 1, parameter_count: 0 })
        ));
    }
}
