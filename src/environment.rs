//! Maps every option to an environment variable: `--max-output` is also `S3UNPACK_MAX_OUTPUT`.

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, Command};

pub(crate) const VARIABLE_PREFIX: &str = "S3UNPACK_";

/// Adds an environment variable to each argument of `command` and of its subcommands.
pub(crate) fn add_environment_variables(command: Command) -> Command {
    command.mut_args(add_environment_variable).mut_subcommands(add_environment_variables)
}

/// An empty variable counts as unset, because a deployment template cannot omit a variable.
fn add_environment_variable(arg: Arg) -> Arg {
    let option_name = arg.get_long().unwrap_or(arg.get_id().as_str());
    let variable_name = format!("{VARIABLE_PREFIX}{}", option_name.to_uppercase().replace('-', "_"));
    if std::env::var_os(&variable_name).is_some_and(|value| value.is_empty()) {
        return arg;
    }
    let arg = arg.env(variable_name).hide_env(true);
    match arg.get_action() {
        ArgAction::SetTrue => arg.value_parser(BoolishValueParser::new()),
        _ => arg,
    }
}

/// Formats the name, short flag, variable and default of each argument of `command`, one per line, for a snapshot.
#[cfg(test)]
pub(crate) fn format_arguments(command: &Command) -> String {
    let format_argument = |arg: &Arg| {
        let mut fields = vec![match arg.get_long() {
            Some(long) => format!("--{long}"),
            None => format!("<{}>", arg.get_id()),
        }];
        fields.extend(arg.get_short().map(|short| format!("-{short}")));
        fields.push(format!("{:?}", arg.get_action()));
        fields.extend(arg.get_env().map(|name| name.display().to_string()));
        fields.extend(arg.get_default_values().iter().map(|value| format!("default={value:?}")));
        fields.join(" ")
    };
    let mut options: Vec<_> = command.get_arguments().filter(|arg| !arg.is_positional()).map(format_argument).collect();
    options.sort();
    command.get_positionals().map(format_argument).chain(options).collect::<Vec<_>>().join("\n")
}
