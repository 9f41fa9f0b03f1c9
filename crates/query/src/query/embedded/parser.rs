//! Parses SQL so that unquoted identifiers match case-insensitively, as they do in Athena and DuckDB.
//!
//! DataFusion either lowercases every identifier, which makes a column named `Date` unreachable without quotes, or
//! matches exactly. This module rewrites each unquoted word to the case of the known name before parsing. Keywords are
//! unaffected, because they are case-insensitive.

use std::collections::{HashMap, HashSet};

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::error::{DataFusionError, Result};
use datafusion::sql::parser::{self, DFParserBuilder};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use crate::query::script::Statement;

/// Each operator in a chain adds one level of recursion in the planner.
const MAX_OPERATOR_CHAIN_LEN: usize = 1000;

/// A parser that resolves identifiers against the names of tables, columns, struct fields and earlier aliases.
#[derive(Default)]
pub(super) struct CaseInsensitiveParser {
    /// The names of tables, columns and fields. A word that equals one of these names is not rewritten.
    exact_names: HashSet<String>,
    /// The first name or alias that was added with each lowercase form.
    name_by_lowercase: HashMap<String, String>,
}

impl CaseInsensitiveParser {
    /// Adds the name of a table, and those of its columns and nested fields.
    pub fn add_table_names(&mut self, table_name: &str, schema: &Schema) {
        schema.fields().iter().for_each(|field| self.add_field_names(field));
        self.add_name(table_name);
    }

    /// Parses `statement`, and records its aliases for later statements.
    pub fn parse_statement(&mut self, statement: &Statement) -> Result<parser::Statement> {
        let text = statement.to_bound_text();
        let mut tokens = Tokenizer::new(&GenericDialect, &text).tokenize_with_location().map_err(ParserError::from)?;
        check_operator_chains(&tokens)?;
        self.add_aliases(&tokens);
        for token in &mut tokens {
            if let Token::Word(word) = &mut token.token
                && word.quote_style.is_none()
                && !self.exact_names.contains(&word.value)
            {
                let lowercase_word = word.value.to_lowercase();
                word.value = self.name_by_lowercase.get(&lowercase_word).cloned().unwrap_or(lowercase_word);
            }
        }
        let tokens: Vec<_> = tokens.into_iter().flat_map(cast_scientific_literal).collect();
        let mut statements = DFParserBuilder::new(tokens).build()?.parse_statements()?;
        let statement_count = statements.len();
        (statements.pop_front().filter(|_| statement_count == 1))
            .ok_or_else(|| DataFusionError::Plan(format!("expected one statement, parsed {statement_count}")))
    }

    fn add_field_names(&mut self, field: &Field) {
        self.add_name(field.name());
        self.add_nested_names(field.data_type());
    }

    fn add_nested_names(&mut self, data_type: &DataType) {
        match data_type {
            DataType::Struct(fields) => fields.iter().for_each(|field| self.add_field_names(field)),
            DataType::List(item) | DataType::LargeList(item) => self.add_nested_names(item.data_type()),
            _ => {}
        }
    }

    fn add_name(&mut self, name: &str) {
        self.exact_names.insert(name.into());
        self.name_by_lowercase.entry(name.to_lowercase()).or_insert_with(|| name.into());
    }

    /// Records every quoted identifier, and every word after `AS`.
    fn add_aliases(&mut self, tokens: &[TokenWithSpan]) {
        let mut follows_as = false;
        for token in tokens {
            match &token.token {
                Token::Whitespace(_) => {}
                Token::Word(word) => {
                    // In `AS DATE`, an uppercase keyword is more likely a type than an alias.
                    let is_type_name = word.keyword != Keyword::NoKeyword && word.value == word.value.to_uppercase();
                    if word.quote_style.is_some() || (follows_as && !is_type_name) {
                        self.name_by_lowercase.entry(word.value.to_lowercase()).or_insert_with(|| word.value.clone());
                    }
                    follows_as = word.keyword == Keyword::AS;
                }
                _ => follows_as = false,
            }
        }
    }
}

/// Rewrites `1e300` to `'1e300'::DOUBLE`. Other numeric literals are exact decimals, which have too small a range.
fn cast_scientific_literal(token: TokenWithSpan) -> Vec<TokenWithSpan> {
    match &token.token {
        Token::Number(text, _) if text.contains(['e', 'E']) => {
            let cast_tokens =
                [Token::SingleQuotedString(text.clone()), Token::DoubleColon, Token::make_keyword("DOUBLE")];
            cast_tokens.map(|cast_token| TokenWithSpan::new(cast_token, token.span)).into()
        }
        _ => vec![token],
    }
}

/// Prevents a stack overflow on `a + b + ...`. DataFusion's parser limits only the depth of parentheses.
fn check_operator_chains(tokens: &[TokenWithSpan]) -> Result<()> {
    use Keyword::{AND, EXCEPT, INTERSECT, IS, JOIN, OR, UNION};
    let mut chain_len = 0;
    // The value of `chain_len` at each unclosed parenthesis.
    let mut outer_chain_lens = Vec::new();
    for token in tokens {
        match &token.token {
            Token::LParen => outer_chain_lens.push(chain_len),
            Token::RParen => chain_len = outer_chain_lens.pop().unwrap_or(0),
            Token::Comma => chain_len = outer_chain_lens.last().copied().unwrap_or(0),
            Token::Word(word) if [AND, OR, IS, JOIN, UNION, EXCEPT, INTERSECT].contains(&word.keyword) => {
                chain_len += 1
            }
            Token::Plus | Token::Minus | Token::Mul | Token::Div | Token::Mod => chain_len += 1,
            Token::StringConcat | Token::DoubleColon => chain_len += 1,
            _ => {}
        }
        if chain_len > MAX_OPERATOR_CHAIN_LEN {
            return Err(DataFusionError::Plan(format!(
                "an expression chains more than {MAX_OPERATOR_CHAIN_LEN} operators: use IN or a table instead"
            )));
        }
    }
    Ok(())
}
