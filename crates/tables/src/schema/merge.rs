//! Computes one Arrow type that can read the files of two schemas.
//!
//! Struct fields are matched by name, and the result has the fields of both, all nullable. Lists are merged by their
//! item type. A [`MergePolicy`] determines the result for every other pair of types.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields, TimeUnit};
use s3unpack_core::Result;

use crate::error::TableError;

/// How two different scalar types are merged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MergePolicy {
    /// Different types are incompatible, unless both are timestamps. Athena reads the files of a Glue table without
    /// casting.
    Strict,
    /// The result is a type that both can be cast to, which is text if no narrower common type exists. `Null` merges
    /// with any type.
    Widen,
}

/// Returns `existing_fields` in their merged types, followed by the fields that only `new_fields` has.
pub fn merge_fields(existing_fields: &Fields, new_fields: &Fields, policy: MergePolicy) -> Result<Fields> {
    let index_by_name: HashMap<_, _> = existing_fields.iter().map(|field| field.name()).zip(0_usize..).collect();
    let name_by_lowercase: HashMap<_, _> =
        existing_fields.iter().map(|field| (field.name().to_lowercase(), field.name())).collect();
    let to_nullable = |field: &Arc<Field>| Field::new(field.name(), field.data_type().clone(), true);
    let mut merged_fields: Vec<_> = existing_fields.iter().map(to_nullable).collect();
    for field in new_fields {
        let name = field.name();
        match index_by_name.get(name) {
            Some(&index) => {
                let data_type = merge_types(existing_fields[index].data_type(), field.data_type(), policy)
                    .map_err(|error| error.with_context(format_args!("column {name:?}")))?;
                merged_fields[index].set_data_type(data_type);
            }
            None if name_by_lowercase.contains_key(&name.to_lowercase()) => {
                let existing_column = name_by_lowercase[&name.to_lowercase()].to_owned();
                return Err(TableError::ColumnCaseMismatch { column: name.clone(), existing_column }.into());
            }
            None => merged_fields.push(to_nullable(field)),
        }
    }
    Ok(merged_fields.into())
}

/// Returns the type that reads values of both `existing_type` and `new_type`.
pub fn merge_types(existing_type: &DataType, new_type: &DataType, policy: MergePolicy) -> Result<DataType> {
    use DataType::*;
    let can_widen = policy == MergePolicy::Widen;
    match (existing_type, new_type) {
        _ if existing_type == new_type => Ok(existing_type.clone()),
        (Struct(existing_fields), Struct(new_fields)) => Ok(Struct(merge_fields(existing_fields, new_fields, policy)?)),
        (List(existing_item), List(new_item)) => {
            let item_type = merge_types(existing_item.data_type(), new_item.data_type(), policy)?;
            Ok(List(Arc::new(Field::new(existing_item.name(), item_type, true))))
        }
        // Glue has one timestamp type for every unit and time zone.
        (Timestamp(..), Timestamp(..)) if !can_widen => Ok(existing_type.clone()),
        (Null, other) | (other, Null) if can_widen => Ok(other.clone()),
        (Dictionary(_, value_type), other) | (other, Dictionary(_, value_type)) if can_widen => {
            merge_types(value_type, other, policy)
        }
        _ if can_widen && !existing_type.is_nested() && !new_type.is_nested() => {
            Ok(widen_scalar_types(existing_type, new_type))
        }
        _ => {
            let expected_type = existing_type.to_string();
            Err(TableError::IncompatibleTypes { expected_type, actual_type: new_type.to_string() }.into())
        }
    }
}

fn widen_scalar_types(left: &DataType, right: &DataType) -> DataType {
    use DataType::*;
    let get_scale = |data_type: &DataType| match data_type {
        Decimal32(_, scale) | Decimal64(_, scale) | Decimal128(_, scale) | Decimal256(_, scale) => *scale,
        _ => 0,
    };
    let both_match = |predicate: fn(&DataType) -> bool| predicate(left) && predicate(right);
    match (left, right) {
        _ if both_match(|data_type| data_type.is_integer() && *data_type != UInt64) => Int64,
        _ if both_match(|data_type| data_type.is_numeric() && !data_type.is_floating()) => {
            Decimal128(38, get_scale(left).max(get_scale(right)))
        }
        _ if both_match(DataType::is_numeric) => Float64,
        (Timestamp(left_unit, left_zone), Timestamp(right_unit, right_zone))
            if left_zone.is_some() == right_zone.is_some() =>
        {
            Timestamp(*left_unit.max(right_unit), left_zone.clone())
        }
        (Date32, Timestamp(unit, None)) | (Timestamp(unit, None), Date32) => {
            Timestamp(*unit.max(&TimeUnit::Millisecond), None)
        }
        _ => Utf8,
    }
}

#[cfg(test)]
mod tests {
    use arrow::datatypes::DataType::*;
    use s3unpack_core::ErrorKind;

    use super::*;

    fn build_struct(field_names: &[&str]) -> DataType {
        Struct(field_names.iter().map(|name| Field::new(*name, Float64, true)).collect())
    }

    #[test]
    fn widen_policy_returns_a_common_type_in_either_order() {
        let timestamp = |unit| Timestamp(unit, None);
        for (left, right, expected) in [
            (Int32, UInt32, Int64),
            (Int64, Decimal128(18, 2), Decimal128(38, 2)),
            (Float32, Int64, Float64),
            (Int64, Utf8View, Utf8),
            (Null, Date32, Date32),
            (timestamp(TimeUnit::Millisecond), timestamp(TimeUnit::Nanosecond), timestamp(TimeUnit::Nanosecond)),
            (build_struct(&["x"]), build_struct(&["x", "y"]), build_struct(&["x", "y"])),
        ] {
            assert_eq!(merge_types(&left, &right, MergePolicy::Widen).unwrap(), expected);
            assert_eq!(merge_types(&right, &left, MergePolicy::Widen).unwrap(), expected);
        }
        let error = merge_types(&build_struct(&["x"]), &Int64, MergePolicy::Widen).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Corrupt);
    }

    #[test]
    fn strict_policy_adds_struct_fields_and_rejects_scalar_changes() {
        let merge = |existing_type, new_type| merge_types(&existing_type, &new_type, MergePolicy::Strict).ok();
        let build_list = |field_names| DataType::new_list(build_struct(field_names), true);
        assert_eq!(merge(build_list(&["y"]), build_list(&["x"])), Some(build_list(&["y", "x"])));
        let local_timestamp = Timestamp(TimeUnit::Microsecond, None);
        let zoned_timestamp = Timestamp(TimeUnit::Microsecond, Some("+00:00".into()));
        assert_eq!(merge(local_timestamp.clone(), zoned_timestamp), Some(local_timestamp));
        assert_eq!(merge(Int32, Int64), None);
        assert_eq!(merge(Null, Utf8), None);
    }
}
