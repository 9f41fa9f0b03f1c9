//! The Parquet conversion of one member, and the state that the conversions of one job share.
//!
//! Glue is updated before a file is finished. A published file is therefore always in its table, a rejected schema
//! publishes no file, and a Glue failure fails the member, which the next run retries.

use std::io::Read;
use std::sync::Arc;

use arrow::datatypes::{Fields, Schema};
use s3unpack_archive::codec::Resources;
use s3unpack_core::Result;
use s3unpack_engine::sink::{Conversion, ConversionOutcome, MemberOutputs, Route, RouteRequest, SinkContext};
use serde_json::Value;
use tokio::sync::OnceCell;

use crate::convert::plan::ConversionPlan;
use crate::glue::catalog::{GlueCatalog, GlueTable};
use crate::glue::template::{TableDestination, TableTemplate};
use crate::options::{ConvertOptions, InputFormat, TableOptions};
use crate::parquet_output::writer::{SchemaRegistry, WriteOutcome, write_parquet};
use crate::reader::TableReader;
use crate::schema::InferredSchema;

/// Creates the Parquet conversions of one job.
pub(crate) struct ParquetRouter {
    options: TableOptions,
    table_template: Option<TableTemplate>,
    context: SinkContext,
    /// Created for the first member that needs it, because routing must not do I/O.
    catalog: OnceCell<GlueCatalog>,
}

impl ParquetRouter {
    pub fn new(options: &ConvertOptions, context: SinkContext) -> Result<Arc<Self>> {
        let table_template = options.table.as_deref().map(TableTemplate::parse).transpose()?;
        Ok(Arc::new(Self { options: options.input.clone(), table_template, context, catalog: OnceCell::new() }))
    }

    pub fn route_member(self: &Arc<Self>, request: &RouteRequest<'_>, plan: ConversionPlan) -> Result<Route> {
        let placement = match &self.table_template {
            Some(template) => {
                let root_key = (request.root_key.0)()?;
                Some(template.resolve_placement(request.source_key, request.member_path, &root_key)?)
            }
            None => None,
        };
        Ok(Route::Convert(Box::new(ParquetConversion {
            router: Arc::clone(self),
            plan,
            key: placement.as_ref().map_or_else(|| request.key.into(), TableDestination::to_key),
            member_path: request.member_path.into(),
            placement,
        })))
    }

    async fn open_table<'a>(&'a self, placement: &'a TableDestination) -> Result<GlueTable<'a>> {
        let catalog = self.catalog.get_or_init(|| GlueCatalog::connect(&self.context.connector)).await;
        let location = self.context.dest_prefix.join(&placement.to_table_prefix()).url();
        Ok(GlueTable { catalog, placement, location })
    }

    /// Runs `request` from a conversion's blocking thread, unless the job is cancelled first.
    fn block_on<T>(&self, outputs: &dyn MemberOutputs, request: impl Future<Output = Result<T>>) -> Result<T> {
        self.context.runtime.block_on(outputs.cancellation().run_unless_stopped(Box::pin(request)))?
    }
}

struct ParquetConversion {
    router: Arc<ParquetRouter>,
    plan: ConversionPlan,
    /// The key of the output, with the member's original suffix.
    key: String,
    member_path: String,
    /// `None` without `--table`.
    placement: Option<TableDestination>,
}

impl Conversion for ParquetConversion {
    fn get_output_key(&self, output_index: u64) -> String {
        self.plan.get_output_key(&self.key, output_index)
    }

    fn get_unsplit_key(&self) -> Option<String> {
        self.plan.get_unsplit_key(&self.key)
    }

    fn is_gzip_of_member(&self) -> bool {
        false
    }

    fn write_member(
        &self,
        input: &mut dyn Read,
        deferred_state: Option<&Value>,
        resources: &dyn Resources,
        outputs: &mut dyn MemberOutputs,
    ) -> Result<ConversionOutcome> {
        let router = &*self.router;
        let format = self.plan.input_format.unwrap_or(InputFormat::Lines);
        let reader = TableReader::open(input, format, &router.options, resources)?;
        for warning in reader.warnings() {
            outputs.warn(&format!("{}: {warning}", self.member_path));
        }
        let registry = match &self.placement {
            Some(placement) => {
                Some(GlueRegistry { router, table: router.block_on(outputs, router.open_table(placement))? })
            }
            None => None,
        };
        let registry = registry.as_ref().map(|registry| registry as &dyn SchemaRegistry);
        // A stored schema that cannot be deserialized only causes another pass over the member.
        let known_schema: Option<InferredSchema> =
            deferred_state.and_then(|state| serde_json::from_value(state.clone()).ok());
        Ok(match write_parquet(reader, known_schema.as_ref(), self.plan.split_size, registry, outputs)? {
            WriteOutcome::Complete => ConversionOutcome::Written,
            WriteOutcome::Empty => {
                outputs.warn(&format!("{} has no rows, so no file was written", self.member_path));
                ConversionOutcome::Empty
            }
            WriteOutcome::Deferred(schema) => ConversionOutcome::Deferred(serde_json::json!(schema)),
        })
    }
}

/// The blocking interface to the Glue table of one member.
struct GlueRegistry<'a> {
    router: &'a ParquetRouter,
    table: GlueTable<'a>,
}

impl SchemaRegistry for GlueRegistry<'_> {
    fn get_fields(&self, outputs: &dyn MemberOutputs) -> Result<Fields> {
        self.router.block_on(outputs, self.table.get_fields())
    }

    fn register_schema(&self, schema: &Schema, outputs: &dyn MemberOutputs) -> Result<bool> {
        for key in self.table.placement.partition_keys().filter(|key| schema.column_with_name(key).is_some()) {
            outputs
                .warn(&format!("{key:?} is both a column and a partition key: queries return the partition's value"));
        }
        self.router.block_on(outputs, self.table.register_schema(schema))
    }
}
