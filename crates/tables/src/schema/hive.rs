//! Identifiers and type names in the Hive syntax that Glue and Athena use.

use arrow::datatypes::{DataType, Field, TimeUnit};

/// Athena's limit of 255 bytes per name, minus space for a suffix that makes the name unique.
const MAX_NAME_LEN: usize = 245;

/// Returns the Hive name of `data_type`, or `None` if Athena has no such type. `quote_name` formats struct field names.
pub fn format_type(data_type: &DataType, quote_name: &dyn Fn(&str) -> String) -> Option<String> {
    use DataType::*;
    let format_field_type = |field: &Field| format_type(field.data_type(), quote_name);
    Some(match data_type {
        Boolean => "boolean".into(),
        Int8 => "tinyint".into(),
        Int16 | UInt8 => "smallint".into(),
        Int32 | UInt16 => "int".into(),
        Int64 | UInt32 => "bigint".into(),
        Float32 => "float".into(),
        Float64 => "double".into(),
        Decimal32(precision, scale) | Decimal64(precision, scale) | Decimal128(precision, scale) => {
            format!("decimal({precision},{scale})")
        }
        Null | Utf8 | LargeUtf8 | Utf8View => "string".into(),
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => "binary".into(),
        Date32 | Date64 => "date".into(),
        Timestamp(..) => "timestamp".into(),
        Dictionary(_, value_type) => format_type(value_type, quote_name)?,
        List(item) | LargeList(item) | FixedSizeList(item, _) => format!("array<{}>", format_field_type(item)?),
        Struct(fields) => {
            let entries =
                fields.iter().map(|field| Some(format!("{}:{}", quote_name(field.name()), format_field_type(field)?)));
            format!("struct<{}>", entries.collect::<Option<Vec<_>>>()?.join(","))
        }
        Map(entries, _) => match entries.data_type() {
            Struct(pair) if pair.len() == 2 => {
                format!("map<{},{}>", format_field_type(&pair[0])?, format_field_type(&pair[1])?)
            }
            _ => return None,
        },
        _ => return None,
    })
}

/// Returns the Hive name of `data_type` with unquoted field names, or its Arrow name if it has no Hive name.
pub(crate) fn format_unquoted_type(data_type: &DataType) -> String {
    format_type(data_type, &str::to_owned).unwrap_or_else(|| data_type.to_string())
}

/// Parses a Hive type name. Returns `None` if it is invalid, or if text values cannot be converted to that type.
pub(crate) fn parse_type(type_name: &str) -> Option<DataType> {
    let type_name = type_name.trim().to_lowercase();
    let get_arguments = |prefix: &str, suffix: char| type_name.strip_prefix(prefix)?.strip_suffix(suffix);
    if let Some(item_type) = get_arguments("array<", '>') {
        return Some(DataType::new_list(parse_type(item_type)?, true));
    }
    if let Some(entries) = get_arguments("struct<", '>') {
        let parse_field = |entry: &str| {
            let (name, field_type) = entry.split_once(':')?;
            Some(Field::new(name.trim(), parse_type(field_type)?, true))
        };
        return Some(DataType::Struct(split_at_top_level_commas(entries).map(parse_field).collect::<Option<_>>()?));
    }
    if let Some(arguments) = get_arguments("decimal(", ')') {
        let (precision, scale) = arguments.split_once(',').unwrap_or((arguments, "0"));
        let precision: u8 = precision.trim().parse().ok()?;
        let scale: u8 = scale.trim().parse().ok()?;
        let is_valid = (1..=38).contains(&precision) && scale <= precision;
        return is_valid.then_some(DataType::Decimal128(precision, scale as i8));
    }
    Some(match type_name.as_str() {
        "string" | "text" | "varchar" => DataType::Utf8,
        "boolean" | "bool" => DataType::Boolean,
        "tinyint" => DataType::Int8,
        "smallint" => DataType::Int16,
        "int" | "integer" => DataType::Int32,
        "bigint" => DataType::Int64,
        "double" => DataType::Float64,
        "date" => DataType::Date32,
        "timestamp" => DataType::Timestamp(TimeUnit::Microsecond, None),
        _ => return None,
    })
}

/// Splits `text` at the commas that are outside parentheses and angle brackets.
pub(super) fn split_at_top_level_commas(text: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    text.split(move |character| {
        depth += i32::from(matches!(character, '(' | '<')) - i32::from(matches!(character, ')' | '>'));
        character == ',' && depth == 0
    })
}

/// Lowercases `name` and joins its runs of letters, digits and underscores with `_`. The result may be empty.
pub fn to_identifier(name: &str) -> String {
    let lowercase_name = name.to_lowercase();
    let is_separator = |character: char| !character.is_alphanumeric() && character != '_';
    let words: Vec<_> = lowercase_name.split(is_separator).filter(|word| !word.is_empty()).collect();
    let mut identifier = words.join("_");
    identifier.truncate(identifier.floor_char_boundary(MAX_NAME_LEN));
    identifier
}

/// Like [`to_identifier`], but replaces some symbols with words, so that `Discount %` differs from `Discount` and
/// `Price €` from `Price $`.
pub(super) fn to_column_name(name: &str) -> String {
    const SYMBOL_WORDS: [(char, &str); 7] =
        [('%', "pct"), ('#', "num"), ('+', "plus"), ('$', "dollar"), ('€', "euro"), ('£', "pound"), ('¥', "yen")];
    let replace_symbol = |name: String, (symbol, word): &(char, &str)| name.replace(*symbol, &format!(" {word} "));
    to_identifier(&SYMBOL_WORDS.iter().fold(name.to_owned(), replace_symbol))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn valid_type_names_round_trip_and_invalid_ones_are_rejected() {
        for type_name in ["bigint", "decimal(18,2)", "array<struct<a:decimal(38,0),b:array<timestamp>>>"] {
            assert_eq!(format_unquoted_type(&parse_type(type_name).unwrap()), type_name);
        }
        for type_name in ["decimal(39,2)", "decimal(2,3)", "array<>", "money"] {
            assert_eq!(parse_type(type_name), None);
        }
    }

    #[test]
    fn identifier_has_no_characters_that_need_escaping() {
        assert_eq!(to_identifier(" Unit Price ($) "), "unit_price");
        assert_eq!(to_identifier("a`;drop,b:<c>"), "a_drop_b_c");
    }
}
