//! `towline doctor`.

use super::{
    paint::{self, Colour, Output, print},
    run::RunArgs,
};
use crate::doctor::{self, Step, Verdict};

pub async fn show(args: &RunArgs, output: Output) -> anyhow::Result<bool> {
    let mut steps: Vec<Step> = Vec::new();
    let report = |step: Step| {
        if output == Output::Text {
            if let Some(port) = step
                .route
                .filter(|_| steps.last().is_none_or(|last| last.route != step.route))
            {
                print(format_args!("\nroute {port}"));
            }
            describe(&step);
        }
        steps.push(step);
    };
    doctor::examine(args.settings()?, &args.admin.address(), report).await?;
    let ok = !doctor::has_failed(&steps);
    if output == Output::Json {
        paint::print_json(&serde_json::json!({ "ok": ok, "steps": steps }));
    }
    Ok(ok)
}

fn describe(
    Step {
        name,
        verdict,
        detail,
        remedy,
        ..
    }: &Step,
) {
    let mark = match verdict {
        Verdict::Ok => Colour::Green.paint("ok  "),
        Verdict::Warn => Colour::Yellow.paint("warn"),
        Verdict::Fail => Colour::Red.paint("FAIL"),
    };
    print(format_args!("{mark}  {name:<15}  {detail}"));
    if let Some(remedy) = remedy {
        print(format_args!("{:23}-> {remedy}", ""));
    }
}
