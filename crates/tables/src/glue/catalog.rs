//! Creates and updates Glue tables and partitions.
//!
//! Columns are added but never removed. Each update is conditional on the table version and is then read back, so
//! concurrent writers never overwrite each other's columns.

use std::collections::HashMap;
use std::time::Duration;

use arrow::datatypes::{DataType, Field, Fields, Schema};
use aws_sdk_glue::Client;
use aws_sdk_glue::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_glue::types::{
    Column, DatabaseInput, Partition, PartitionInput, SerDeInfo, StorageDescriptor, Table, TableInput,
};
use parking_lot::Mutex;
use s3unpack_core::{Error, ErrorKind, Result};
use s3unpack_store::{Connector, aws};

use crate::error::TableError;
use crate::glue::columns::{merge_columns, to_arrow_field, to_glue_column};
use crate::glue::template::TableDestination;

const HIVE_PARQUET_PACKAGE: &str = "org.apache.hadoop.hive.ql.io.parquet";
/// The number of read-modify-write attempts. The SDK retries throttled requests separately.
const MAX_UPDATE_ATTEMPTS: u32 = 12;
const MAX_CACHED_PARTITION_COUNT: usize = 64;

const NOT_FOUND: &str = "EntityNotFoundException";
const ALREADY_EXISTS: &str = "AlreadyExistsException";
const CONCURRENT_MODIFICATION: &str = "ConcurrentModificationException";

/// The Glue client of one job.
pub(crate) struct GlueCatalog {
    client: Client,
    /// Serializes the updates of this job, which would otherwise conflict with each other.
    update_lock: tokio::sync::Mutex<()>,
    /// The columns that each partition is known to have, by location. Types never change, so a file without new columns
    /// needs no Glue request.
    registered_columns: Mutex<HashMap<String, Vec<Column>>>,
}

impl GlueCatalog {
    /// Creates a client for the default account and region.
    pub async fn connect(connector: &Connector) -> Self {
        let config = aws_sdk_glue::config::Builder::from(&connector.build_catalog_config(None).await)
            .retry_partition(aws::build_unlimited_retry_partition());
        Self {
            client: Client::from_conf(config.build()),
            update_lock: Default::default(),
            registered_columns: Mutex::default(),
        }
    }

    fn cache_columns(&self, partition_location: String, columns: Vec<Column>) {
        let mut registered_columns = self.registered_columns.lock();
        if registered_columns.len() == MAX_CACHED_PARTITION_COUNT {
            registered_columns.clear();
        }
        registered_columns.insert(partition_location, columns);
    }
}

/// The table and partition that one member is added to. They may not exist yet.
pub(crate) struct GlueTable<'a> {
    pub catalog: &'a GlueCatalog,
    pub placement: &'a TableDestination,
    /// The URL of the table's prefix, ending with `/`.
    pub location: String,
}

impl GlueTable<'_> {
    /// Returns the table's columns, which are empty if it does not exist. Fails if the file cannot be added to it.
    pub async fn get_fields(&self) -> Result<Fields> {
        if let Some(columns) = self.catalog.registered_columns.lock().get(&self.format_partition_location()) {
            return Ok(columns.iter().map(to_arrow_field).collect());
        }
        Ok(self.get_current_columns().await?.iter().flatten().map(to_arrow_field).collect())
    }

    /// Creates the database, table, columns and partition that a file with `schema` needs.
    ///
    /// Returns `false` and changes nothing if the table has a different type for one of the columns.
    pub async fn register_schema(&self, schema: &Schema) -> Result<bool> {
        let _update_guard = self.catalog.update_lock.lock().await;
        // Athena rejects a table in which a column and a partition key have the same name.
        let is_data_field = |field: &&Field| self.placement.partition_keys().all(|key| key != field.name());
        let fields: Vec<&Field> = schema.fields().iter().map(AsRef::as_ref).filter(is_data_field).collect();
        let partition_location = self.format_partition_location();
        let cached_columns = self.catalog.registered_columns.lock().get(&partition_location).cloned();
        if cached_columns.is_some_and(|columns| merge_columns(&columns, &fields) == Some(columns)) {
            return Ok(true);
        }
        self.catalog.registered_columns.lock().remove(&partition_location);
        // The loop succeeds only when GetTable returns every column, so each change is read back.
        for attempt_index in 0..MAX_UPDATE_ATTEMPTS {
            let is_applied = match self.get_table().await? {
                None => self.create_table(&fields).await?,
                Some(table) => {
                    let mut storage =
                        table.storage_descriptor.clone().unwrap_or_else(|| self.build_storage_descriptor());
                    let Some(columns) = merge_columns(storage.columns(), &fields) else { return Ok(false) };
                    if columns == storage.columns() {
                        self.register_partition(storage).await?;
                        self.catalog.cache_columns(partition_location, columns);
                        return Ok(true);
                    }
                    storage.columns = Some(columns);
                    self.update_table(table, storage).await?
                }
            };
            if !is_applied {
                let max_backoff_millis = 50 << attempt_index.min(6);
                tokio::time::sleep(Duration::from_millis(fastrand::u64(..max_backoff_millis))).await;
            }
        }
        Err(self.create_contention_error())
    }

    /// Returns the table, or `None` if it does not exist. Fails if the file cannot be added to it.
    async fn get_table(&self) -> Result<Option<Table>> {
        let request =
            self.catalog.client.get_table().database_name(&self.placement.database).name(&self.placement.table);
        let response = self.check_response("GetTable", &[NOT_FOUND], request.send().await)?;
        let Some(table) = response.and_then(|response| response.table) else { return Ok(None) };
        self.validate_table(&table)?;
        Ok(Some(table))
    }

    async fn get_current_columns(&self) -> Result<Option<Vec<Column>>> {
        Ok(self.get_table().await?.and_then(|table| table.storage_descriptor?.columns))
    }

    fn validate_table(&self, table: &Table) -> Result<(), TableError> {
        let storage = table.storage_descriptor();
        let serde_library =
            storage.and_then(|storage| storage.serde_info()?.serialization_library()).unwrap_or_default();
        // Iceberg and Delta tables have a `table_type` parameter. They read only the files in their own metadata.
        if let Some(value) = table.parameters().and_then(|parameters| parameters.get("table_type")).cloned() {
            return Err(TableError::NotParquetTable { table: self.format_name(), property: "table_type", value });
        }
        if !serde_library.to_lowercase().contains("parquet") {
            let value = serde_library.to_owned();
            return Err(TableError::NotParquetTable { table: self.format_name(), property: "SerDe", value });
        }
        let actual_location = storage.and_then(|storage| storage.location()).unwrap_or_default();
        if !self.location.starts_with(&format!("{}/", actual_location.trim_end_matches('/'))) {
            return Err(TableError::TableLocationMismatch {
                table: self.format_name(),
                expected: self.location.clone(),
                actual: actual_location.into(),
            });
        }
        let table_keys: Vec<_> = table.partition_keys().iter().map(|column| column.name.clone()).collect();
        let file_keys: Vec<_> = self.placement.partition_keys().map(String::from).collect();
        if table_keys != file_keys {
            return Err(TableError::PartitionKeyMismatch { table: self.format_name(), table_keys, file_keys });
        }
        Ok(())
    }

    /// Creates the table, and its database if necessary. Returns `false` if another writer created the table first.
    async fn create_table(&self, fields: &[&Field]) -> Result<bool> {
        let client = &self.catalog.client;
        let database = &self.placement.database;
        let mut storage = self.build_storage_descriptor();
        storage.columns = merge_columns(&[], fields);
        let partition_keys = self.placement.partition_keys().map(|key| to_glue_column(key, &DataType::Utf8)).collect();
        let table_input = TableInput::builder()
            .name(&self.placement.table)
            .table_type("EXTERNAL_TABLE")
            .parameters("EXTERNAL", "TRUE")
            .parameters("classification", "parquet")
            .storage_descriptor(storage)
            .set_partition_keys(Some(partition_keys))
            .build()
            .expect("the name is set");
        let request = client.create_table().database_name(database).table_input(table_input);
        let race_codes = [ALREADY_EXISTS, CONCURRENT_MODIFICATION];
        let mut result = request.clone().send().await;
        // CreateTable is tried first, so that glue:CreateDatabase is required only if the database is missing.
        if result.as_ref().is_err_and(|error| error.code() == Some(NOT_FOUND)) {
            let database_input = DatabaseInput::builder().name(database).build().expect("the name is set");
            let database_result = client.create_database().database_input(database_input).send().await;
            self.check_response("CreateDatabase", &race_codes, database_result)?;
            result = request.send().await;
        }
        Ok(self.check_response("CreateTable", &race_codes, result)?.is_some())
    }

    /// Replaces the storage descriptor of `table`. Returns `false` if the table has changed since it was read.
    async fn update_table(&self, table: Table, storage: StorageDescriptor) -> Result<bool> {
        // UpdateTable replaces the entire definition, so the other attributes are copied.
        let table_input = TableInput::builder()
            .name(table.name)
            .set_description(table.description)
            .set_owner(table.owner)
            .retention(table.retention)
            .set_table_type(table.table_type)
            .set_parameters(table.parameters)
            .set_partition_keys(Some(table.partition_keys.unwrap_or_default()))
            .storage_descriptor(storage)
            .build()
            .expect("the name is set");
        let request = (self.catalog.client.update_table())
            .database_name(&self.placement.database)
            .table_input(table_input)
            .set_version_id(table.version_id);
        Ok(self.check_response("UpdateTable", &[CONCURRENT_MODIFICATION], request.send().await)?.is_some())
    }

    /// Creates the partition, or copies the table's columns to it. Athena reads a partition with the partition's own
    /// columns. `storage` is the table's storage descriptor.
    async fn register_partition(&self, mut storage: StorageDescriptor) -> Result<()> {
        if self.placement.partition.is_empty() {
            return Ok(());
        }
        let expected_location = self.format_partition_location();
        storage.location = Some(expected_location.clone());
        for _ in 0..MAX_UPDATE_ATTEMPTS {
            let Some(partition) = self.get_partition().await? else {
                if self.create_partition(storage.clone()).await? {
                    return Ok(());
                }
                continue;
            };
            let mut partition_storage =
                partition.storage_descriptor.unwrap_or_else(|| StorageDescriptor::builder().build());
            let actual_location = partition_storage.location().unwrap_or_default();
            if actual_location.trim_end_matches('/') != expected_location.trim_end_matches('/') {
                let table = self.format_name();
                let actual = actual_location.into();
                return Err(TableError::PartitionLocationMismatch { table, expected: expected_location, actual }.into());
            }
            // UpdatePartition has no version precondition. Instead every writer compares the partition's columns with
            // the table's again after its update, so the last update has the current columns.
            storage.columns = self.get_current_columns().await?;
            if partition_storage.columns == storage.columns {
                return Ok(());
            }
            partition_storage.columns = storage.columns.clone();
            self.update_partition(partition_storage, partition.parameters).await?;
        }
        Err(self.create_contention_error())
    }

    async fn get_partition(&self) -> Result<Option<Partition>> {
        let request = (self.catalog.client.get_partition())
            .database_name(&self.placement.database)
            .table_name(&self.placement.table)
            .set_partition_values(Some(self.get_partition_values()));
        let response = self.check_response("GetPartition", &[NOT_FOUND], request.send().await)?;
        Ok(response.and_then(|response| response.partition))
    }

    /// Returns `false` if another writer created the partition first.
    async fn create_partition(&self, storage: StorageDescriptor) -> Result<bool> {
        let input = PartitionInput::builder().set_values(Some(self.get_partition_values())).storage_descriptor(storage);
        let request = (self.catalog.client.create_partition())
            .database_name(&self.placement.database)
            .table_name(&self.placement.table)
            .partition_input(input.build());
        Ok(self.check_response("CreatePartition", &[ALREADY_EXISTS], request.send().await)?.is_some())
    }

    async fn update_partition(
        &self,
        storage: StorageDescriptor,
        parameters: Option<HashMap<String, String>>,
    ) -> Result<()> {
        let input = PartitionInput::builder()
            .set_values(Some(self.get_partition_values()))
            .set_parameters(parameters)
            .storage_descriptor(storage);
        let request = (self.catalog.client.update_partition())
            .database_name(&self.placement.database)
            .table_name(&self.placement.table)
            .set_partition_value_list(Some(self.get_partition_values()))
            .partition_input(input.build());
        self.check_response("UpdatePartition", &[CONCURRENT_MODIFICATION], request.send().await)?;
        Ok(())
    }

    /// Returns the response of the Glue API `action`, or `None` if it failed with one of `expected_codes`.
    fn check_response<T, E>(
        &self,
        action: &str,
        expected_codes: &[&str],
        result: Result<T, SdkError<E>>,
    ) -> Result<Option<T>>
    where
        E: ProvideErrorMetadata + std::error::Error + Send + Sync + 'static,
    {
        let sdk_error = match result {
            Ok(response) => return Ok(Some(response)),
            Err(error) if error.code().is_some_and(|code| expected_codes.contains(&code)) => return Ok(None),
            Err(error) => error,
        };
        let error =
            aws::classify_sdk_error(format_args!("call {action} on Glue table {}", self.format_name()), sdk_error);
        Err(match error.kind() {
            ErrorKind::Denied => error
                .with_hint(format!("allow glue:{action} on the catalog, the database and the table, then run again")),
            kind if kind.is_retryable() => error.with_hint("run the same command again when Glue is available"),
            _ => error,
        })
    }

    fn build_storage_descriptor(&self) -> StorageDescriptor {
        let serde_info =
            SerDeInfo::builder().serialization_library(format!("{HIVE_PARQUET_PACKAGE}.serde.ParquetHiveSerDe"));
        StorageDescriptor::builder()
            .location(&self.location)
            .input_format(format!("{HIVE_PARQUET_PACKAGE}.MapredParquetInputFormat"))
            .output_format(format!("{HIVE_PARQUET_PACKAGE}.MapredParquetOutputFormat"))
            .serde_info(serde_info.build())
            .build()
    }

    fn get_partition_values(&self) -> Vec<String> {
        self.placement.partition.iter().map(|(_, value)| value.clone()).collect()
    }

    fn format_partition_location(&self) -> String {
        format!("{}{}", self.location, self.placement.to_partition_prefix())
    }

    fn format_name(&self) -> String {
        format!("{}.{}", self.placement.database, self.placement.table)
    }

    fn create_contention_error(&self) -> Error {
        TableError::ConcurrentModification { table: self.format_name(), attempt_count: MAX_UPDATE_ATTEMPTS }.into()
    }
}
