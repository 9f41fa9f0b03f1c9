//! The rules that the bucket must satisfy whenever no run is active.

use std::collections::BTreeSet;

use super::archive::{BUCKET, Source};
use super::outputs::Expansion;
use super::state::{Model, RuleResult, Violation, check_rule};
use super::write_rules::{is_current_row, parse_manifest};

pub fn check_idle_state(model: &Model) -> RuleResult {
    for (source, success) in &model.successes {
        let filter = model.runs[success.run_id].spec.options.filter;
        for output in success.expansion.iter_final_outputs(filter) {
            check_rule(model.is_present_or_removed(*source, output), "the outputs of a success remain", || {
                format!("run {} reported {}", success.run_id, output.key)
            })?;
        }
    }
    Source::ALL.into_iter().try_for_each(|source| check_manifest(model, source))
}

fn check_manifest(model: &Model, source: Source) -> RuleResult {
    let manifest_key = source.to_manifest_key();
    let Some(run_id) = model.state_writers.get(&manifest_key) else { return Ok(()) };
    let options = model.runs[*run_id].spec.options;
    let (header, rows) = parse_manifest(&model.s3.get_object(BUCKET, &manifest_key).unwrap());
    let format_detail = |key: &str| format!("{key} in the manifest of {} from run {run_id}", source.file_name());

    let version = model.uploads[&source].iter().find(|version| header["version"] == version.etag);
    let expansion = version.map(|version| Expansion::new(source, &version.archive, options.layout));
    let Some(expansion) = expansion.filter(|expansion| expansion.is_valid(options.filter)) else {
        return Err(Violation { rule: "a manifest has a valid version", detail: format_detail("the header") });
    };
    let expected_keys: BTreeSet<_> = expansion.iter_final_outputs(options.filter).map(|output| &output.key).collect();
    let actual_keys: Vec<_> = rows.iter().filter(|(_, row)| is_current_row(row)).map(|(key, _)| key).collect();
    let is_exact = actual_keys.iter().eq(&expected_keys) && header["objects"] == expected_keys.len();
    check_rule(is_exact, "a manifest lists exactly the selected members", || {
        format_detail(&format!("expected {expected_keys:?}, got {actual_keys:?}"))
    })?;

    for output in expansion.iter_final_outputs(options.filter) {
        let is_present = model.is_present_or_removed(source, output);
        check_rule(is_present, "the objects of a manifest exist", || format_detail(&output.key))?;
        let (_, row) = rows.iter().find(|(key, row)| *key == output.key && is_current_row(row)).unwrap();
        let is_described = output.is_gzip
            || (row["size"] == output.content.len()
                && (output.content.len() > 4096
                    || row["crc32"] == format!("{:08x}", crc32fast::hash(&output.content))));
        check_rule(is_described, "a manifest has the size and CRC-32 of each object", || {
            format_detail(&row.to_string())
        })?;
    }
    for (key, row) in rows.iter().filter(|(_, row)| row["outcome"] == "stale") {
        let is_present = model.objects.contains_key(key) || model.was_key_removed(key);
        check_rule(is_present, "the stale objects of a manifest exist", || format_detail(&row.to_string()))?;
    }
    Ok(())
}
