//! Overrides the DataFusion arithmetic that loses digits silently.
//!
//! By default DataFusion wraps on integer overflow, truncates `7 / 2` to 3, truncates the average of decimals after
//! four additional decimal places, and compares a double with a decimal in a way that makes 70.07 differ from 70.07.

use arrow::compute::kernels::numeric;
use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::FunctionRewrite;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawAggregateExpr, RawBinaryExpr, RawWindowExpr};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, cast,
};
use datafusion::physical_expr_common::datum;
use datafusion::sql::sqlparser::ast::BinaryOperator;

/// The scalar functions that coerce their arguments to a common type and return one of them.
const SELECTION_FUNCTIONS: [&str; 6] = ["coalesce", "nvl", "nvl2", "nullif", "greatest", "least"];

/// The expression planner and rewrite rule that apply the overrides.
#[derive(Debug)]
pub(super) struct ExactArithmetic;

impl ExprPlanner for ExactArithmetic {
    fn plan_binary_op(&self, expr: RawBinaryExpr, schema: &DFSchema) -> Result<PlannerResult<RawBinaryExpr>> {
        let both_have_type =
            |predicate| has_type(&expr.left, schema, predicate) && has_type(&expr.right, schema, predicate);
        let operation = match expr.op {
            BinaryOperator::Divide if both_have_type(DataType::is_numeric) => {
                let quotient = cast(expr.left, DataType::Float64) / cast(expr.right, DataType::Float64);
                return Ok(PlannerResult::Planned(quotient));
            }
            BinaryOperator::Plus if both_have_type(DataType::is_integer) => NumericOperation::CheckedAdd,
            BinaryOperator::Minus if both_have_type(DataType::is_integer) => NumericOperation::CheckedSubtract,
            BinaryOperator::Multiply if both_have_type(DataType::is_integer) => NumericOperation::CheckedMultiply,
            _ => return Ok(PlannerResult::Original(expr)),
        };
        Ok(PlannerResult::Planned(operation.to_call_expr(vec![expr.left, expr.right])))
    }

    fn plan_aggregate(&self, mut expr: RawAggregateExpr) -> Result<PlannerResult<RawAggregateExpr>> {
        widen_aggregate_args(expr.func.name(), &mut expr.args);
        Ok(PlannerResult::Original(expr))
    }

    fn plan_window(&self, mut expr: RawWindowExpr) -> Result<PlannerResult<RawWindowExpr>> {
        widen_aggregate_args(expr.func_def.name(), &mut expr.args);
        Ok(PlannerResult::Original(expr))
    }
}

/// Where an expression mixes doubles and decimals, casts the decimals to doubles, as other databases do. DataFusion's
/// cast in the other direction is inexact.
impl FunctionRewrite for ExactArithmetic {
    fn name(&self) -> &str {
        "cast_decimals_to_doubles"
    }

    fn rewrite(&self, expr: Expr, schema: &DFSchema, _: &ConfigOptions) -> Result<Transformed<Expr>> {
        let coerces_operands = match &expr {
            Expr::BinaryExpr(_) | Expr::Between(_) | Expr::InList(_) | Expr::Case(_) => true,
            Expr::ScalarFunction(function) => SELECTION_FUNCTIONS.contains(&function.name()),
            _ => false,
        };
        let mut has_double_operand = false;
        if coerces_operands {
            expr.apply_children(|operand| {
                has_double_operand |= has_type(operand, schema, DataType::is_floating);
                Ok(TreeNodeRecursion::Continue)
            })?;
        }
        if !has_double_operand {
            return Ok(Transformed::no(expr));
        }
        expr.map_children(|operand| {
            Ok(if has_type(&operand, schema, DataType::is_decimal) {
                Transformed::yes(cast(operand, DataType::Float64))
            } else {
                Transformed::no(operand)
            })
        })
    }
}

fn has_type(expr: &Expr, schema: &DFSchema, predicate: fn(&DataType) -> bool) -> bool {
    expr.get_type(schema).is_ok_and(|data_type| predicate(&data_type))
}

/// The types of `args` are not known at this stage, so each is wrapped in a function that casts it during coercion.
fn widen_aggregate_args(aggregate_name: &str, args: &mut Vec<Expr>) {
    let operation = match aggregate_name {
        "sum" => NumericOperation::IntegerToDecimal,
        "avg" | "median" => NumericOperation::NumberToDouble,
        _ => return,
    };
    *args = args.drain(..).map(|arg| operation.to_call_expr(vec![arg])).collect();
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum NumericOperation {
    CheckedAdd,
    CheckedSubtract,
    CheckedMultiply,
    IntegerToDecimal,
    NumberToDouble,
}

impl NumericOperation {
    fn to_call_expr(self, args: Vec<Expr>) -> Expr {
        let signature = Signature::user_defined(Volatility::Immutable);
        ScalarUDF::new_from_impl(NumericFunction { operation: self, signature }).call(args)
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct NumericFunction {
    operation: NumericOperation,
    signature: Signature,
}

impl ScalarUDFImpl for NumericFunction {
    fn name(&self) -> &str {
        match self.operation {
            NumericOperation::CheckedAdd => "+",
            NumericOperation::CheckedSubtract => "-",
            NumericOperation::CheckedMultiply => "*",
            NumericOperation::IntegerToDecimal => "wide",
            NumericOperation::NumberToDouble => "double",
        }
    }

    /// Names a result column without an alias after the original expression, not after this function.
    fn schema_name(&self, args: &[Expr]) -> Result<String> {
        let arg_names: Vec<_> = args.iter().map(|arg| arg.schema_name().to_string()).collect();
        Ok(match &arg_names[..] {
            [left, right] => format!("({left} {} {right})", self.name()),
            _ => arg_names.concat(),
        })
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, arg_types: &[DataType]) -> Result<Vec<DataType>> {
        use NumericOperation::*;
        let coerce_type = |arg_type: &DataType| match self.operation {
            CheckedAdd | CheckedSubtract | CheckedMultiply => DataType::Int64,
            IntegerToDecimal if arg_type.is_integer() => DataType::Decimal128(20, 0),
            NumberToDouble if arg_type.is_numeric() => DataType::Float64,
            _ => arg_type.clone(),
        };
        Ok(arg_types.iter().map(coerce_type).collect())
    }

    fn return_type(&self, arg_types: &[DataType]) -> Result<DataType> {
        Ok(self.coerce_types(arg_types)?.pop().unwrap_or(DataType::Null))
    }

    fn invoke_with_args(&self, ScalarFunctionArgs { args, .. }: ScalarFunctionArgs) -> Result<ColumnarValue> {
        match self.operation {
            NumericOperation::CheckedAdd => datum::apply(&args[0], &args[1], numeric::add),
            NumericOperation::CheckedSubtract => datum::apply(&args[0], &args[1], numeric::sub),
            NumericOperation::CheckedMultiply => datum::apply(&args[0], &args[1], numeric::mul),
            // Type coercion has already cast the argument.
            NumericOperation::IntegerToDecimal | NumericOperation::NumberToDouble => Ok(args[0].clone()),
        }
    }
}
