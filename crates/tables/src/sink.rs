//! The sink for `--to`, `--split-size` and `--table`. It validates the options and routes each member to a conversion.

use std::collections::BTreeMap;

use s3unpack_archive::format::has_archive_suffix;
use s3unpack_core::Result;
use s3unpack_engine::omit_default_options;
use s3unpack_engine::sink::{MemberRouter, Route, RouteRequest, Sink, SinkContext, SinkProperties};
use s3unpack_store::Location;
use serde_json::{Value, json};

use crate::convert::plan::ConversionPlan;
use crate::convert::text::TextConversion;
use crate::error::TableError;
#[cfg(feature = "tables")]
use crate::glue::template::TableTemplate;
use crate::options::{ConvertOptions, InputFormat, OutputFormat};
#[cfg(feature = "tables")]
use crate::parquet_output::conversion::ParquetRouter;

/// Converts members as specified by [`ConvertOptions`].
pub struct ConversionSink {
    options: ConvertOptions,
}

impl ConversionSink {
    /// Creates the sink. Returns a usage error if `options` are invalid or would have no effect.
    pub fn new(mut options: ConvertOptions) -> Result<Self> {
        #[cfg(feature = "tables")]
        {
            crate::schema::validate_schema_options(&options.input)?;
            options.table.as_deref().map(TableTemplate::parse).transpose()?;
        }
        options.normalize_and_validate()?;
        Ok(Self { options })
    }
}

impl Sink for ConversionSink {
    fn get_output_options(&self) -> BTreeMap<String, Value> {
        let input = &self.options.input;
        omit_default_options([
            ("to", json!(self.options.to)),
            ("split_size", json!(self.options.split_size)),
            ("table", json!(self.options.table)),
            ("input_format", json!(input.input_format)),
            ("delimiter", json!(input.delimiter.map(char::from))),
            ("encoding", json!(input.encoding.map(|encoding| encoding.name()))),
            ("skip_rows", json!(input.skip_rows)),
            ("first_row", json!(input.first_row)),
            ("no_quotes", json!(input.no_quotes)),
            ("records", json!(input.records)),
            ("flatten", json!(input.flatten)),
            ("schema", json!(input.schema)),
            ("date_format", json!(input.date_format)),
            ("decimal_mark", json!(input.decimal_mark)),
            ("null_value", json!(input.null_value)),
        ])
    }

    fn get_properties(&self) -> SinkProperties {
        SinkProperties {
            converts_members: self.options.converts_members(),
            splits_members: self.options.split_size.is_some(),
            relocates_members: self.options.table.is_some(),
        }
    }

    fn create_router(&self, context: SinkContext) -> Result<Box<dyn MemberRouter>> {
        if self.options.table.is_some() && !matches!(context.dest, Location::S3 { .. }) {
            return Err(TableError::TableRequiresS3 { dest: context.dest.to_string() }.into());
        }
        Ok(Box::new(ConversionRouter {
            options: self.options.clone(),
            is_url_source: matches!(context.source, Location::Http(_)),
            #[cfg(feature = "tables")]
            parquet_router: ParquetRouter::new(&self.options, context)?,
        }))
    }
}

struct ConversionRouter {
    options: ConvertOptions,
    is_url_source: bool,
    #[cfg(feature = "tables")]
    parquet_router: std::sync::Arc<ParquetRouter>,
}

impl ConversionRouter {
    fn detect_input_format(&self, request: &RouteRequest<'_>) -> Option<InputFormat> {
        let member_format = InputFormat::from_path(request.member_path, &self.options.input);
        if !(request.is_only_member && self.is_url_source) {
            return member_format;
        }
        // A URL path rarely has a suffix. Fall back to the suffix of the key, and then to JSON, which most APIs return.
        member_format
            .or_else(|| InputFormat::from_path(request.key, &self.options.input))
            .or(self.options.parses_records().then_some(InputFormat::Json))
    }
}

impl MemberRouter for ConversionRouter {
    fn accepts_non_archive(&self, file_name: &str, is_named: bool) -> bool {
        let input_format = InputFormat::from_path(file_name, &self.options.input);
        let plan = ConversionPlan::new(file_name, input_format, &self.options);
        let is_parsed = plan.and_then(|plan| plan.output_format).is_some_and(OutputFormat::parses_records);
        let is_converted_response = self.is_url_source && self.options.converts_members();
        is_parsed || is_converted_response || (is_named && (plan.is_some() || self.options.is_parquet()))
    }

    fn route_member(&self, request: &RouteRequest<'_>) -> Result<Route> {
        let options = &self.options;
        if !options.converts_members() {
            return Ok(Route::Verbatim);
        }
        let path = request.member_path;
        match ConversionPlan::new(path, self.detect_input_format(request), options) {
            #[cfg(feature = "tables")]
            Some(plan) if options.is_parquet() => self.parquet_router.route_member(request, plan),
            Some(plan) => {
                let conversion = TextConversion { plan, key: request.key.into(), options: options.input.clone() };
                Ok(Route::Convert(Box::new(conversion)))
            }
            None if !options.is_parquet() => Ok(Route::Verbatim),
            None if request.is_only_member && request.is_named => {
                Err(TableError::UnknownInputFormat { path: path.into() }.into())
            }
            None => {
                let hint = if has_archive_suffix(path) { "; pass --nested to expand it" } else { "" };
                Ok(Route::Unsupported { warning: format!("skipped {path}, which is not CSV or JSON{hint}") })
            }
        }
    }
}
