//! Reads the `[class.NAME]` tables.

use pacer_abi::{Calls, Class, ClassOptions, Exchange, Name, Phase, Phases, Release, Schedule, Steady};

use crate::table::{Entry, Result, Table};

pub(crate) fn parse(entry: &Entry<'_>) -> Result<(Class, ClassOptions)> {
    let name = Name::new(entry.name).ok_or_else(|| {
        entry.error(format!(
            "{:?} cannot name a class; use 1 to 32 letters, digits, `.`, `_` or `-`",
            entry.name
        ))
    })?;
    let mut table = entry.table("[class.default]")?;
    let is_steady = table.take("steady", Entry::flag)? == Some(true);
    let options = options(&mut table, is_steady)?;
    let schedule = if is_steady {
        Schedule::Steady(steady(entry, table)?)
    } else {
        Schedule::Exchange(exchange(entry, table)?)
    };
    let class = Class { name, schedule };
    let checked = class.validate().and_then(|()| options.validate(&class));
    checked.map_err(|error| entry.error(format!("class `{}`: {error}", entry.name)))?;
    Ok((class, options))
}

fn options(table: &mut Table<'_>, is_steady: bool) -> Result<ClassOptions> {
    let mut options = ClassOptions::NONE;
    let sizes = ClassOptions::MIN_CELL_SIZE.into()..=ClassOptions::MAX_CELL_SIZE.into();
    options.cell_size = table.take("cell_size", |entry| entry.number(sizes))?;
    table.set("phases", &mut options.phases, phases)?;
    table.set(if is_steady { "up_phases" } else { "request_phases" }, &mut options.up_phases, phases)?;
    if is_steady {
        options.poll = table.take("poll", Entry::duration)?;
    }
    Ok(options)
}

fn phases(entry: &Entry<'_>) -> Result<Phases> {
    const FORM: &str = r#"a list such as [{ cells = 100, spacing = "1ms" }]"#;
    let phase = |mut table: Table<'_>| {
        let (cells, spacing) = (
            table.take("cells", |entry| entry.number(1..=1 << 24))?,
            table.take("spacing", Entry::duration)?,
        );
        table.finish("in a phase")?;
        cells
            .zip(spacing)
            .map(|(cells, spacing)| Phase { cells, spacing })
            .ok_or_else(|| entry.expected(FORM))
    };
    let phases = entry.tables(FORM)?.into_iter().map(phase).collect::<Result<Vec<_>>>()?;
    Phases::new(phases).map_err(|error| entry.error(format!("`{}`: {error}", entry.name)))
}

fn exchange(class: &Entry<'_>, mut table: Table<'_>) -> Result<Exchange> {
    let delay = table.take("delay", Entry::duration)?;
    let spacing = table.take("spacing", Entry::duration)?;
    let cells = table.take("cells", Entry::count)?;

    // A missing setting is reported last, since a misspelt one is the likelier cause.
    let mut exchange = Exchange::new(delay.unwrap_or(0), spacing.unwrap_or(0), cells.unwrap_or(0));
    table.set("request_delay", &mut exchange.request_delay, Entry::duration)?;
    table.set("request_spacing", &mut exchange.request_spacing, Entry::duration)?;
    table.set("request_cells", &mut exchange.request_cells, Entry::count)?;
    table.set("greeting_delay", &mut exchange.greeting_delay, Entry::duration)?;
    table.set("release", &mut exchange.release, |entry| {
        entry.choice(&[("end", Release::End), ("immediate", Release::Immediate)])
    })?;
    exchange.indicator_at = table.take("indicator_at", Entry::duration)?;
    table.set("nameable", &mut exchange.nameable, Entry::flag)?;
    let extend =
        table.take("overrun", |entry| entry.choice(&[("reset", false), ("extend", true)]))? == Some(true);
    let budget = table.take("leak_budget", |entry| match extend {
        true => entry.number(1..=u32::MAX.into()),
        false => Err(entry.error(r#"`leak_budget` needs overrun = "extend"; add that, or remove it"#)),
    })?;
    exchange.extend = if extend { Some(require(class, budget, "leak_budget = 10000")?) } else { None };
    exchange.anchored = calls(class, &mut table)?;
    table.finish(&format!("in class `{}`, which does not have `steady = true`", class.name))?;

    require(class, delay, r#"delay = "10ms""#)?;
    require(class, spacing, r#"spacing = "200us""#)?;
    require(class, cells, "cells = 400")?;
    Ok(exchange)
}

fn calls(class: &Entry<'_>, table: &mut Table<'_>) -> Result<Option<Calls>> {
    let anchored = table.take("anchored", Entry::flag)? == Some(true);
    let check = |entry: &Entry<'_>| match anchored {
        true => Ok(()),
        false => Err(entry.error(format!("`{}` needs anchored = true; add that, or remove it", entry.name))),
    };
    let count = table.take("calls", |entry| check(entry).and_then(|()| entry.count()))?.unwrap_or(1);
    let spacing = table.take("call_spacing", |entry| check(entry).and_then(|()| entry.duration()))?;
    let spacing = require(class, spacing.or((count < 2).then_some(0)), r#"call_spacing = "20ms""#)?;
    Ok(anchored.then_some(Calls { count, spacing }))
}

fn steady(class: &Entry<'_>, mut table: Table<'_>) -> Result<Steady> {
    let spacing = table.take("spacing", Entry::duration)?;
    let up_spacing = table.take("up_spacing", Entry::duration)?;
    let lease = table.take("lease", Entry::duration)?;
    let linger = table.take("linger", Entry::duration)?.unwrap_or(0);
    table.finish(&format!("in the steady class `{}`", class.name))?;

    let spacing = require(class, spacing, r#"spacing = "500us""#)?;
    Ok(Steady { spacing, up_spacing: up_spacing.unwrap_or(spacing), lease, linger })
}

fn require<T>(class: &Entry<'_>, value: Option<T>, example: &str) -> Result<T> {
    value.ok_or_else(|| {
        class.error(format!("class `{}` is incomplete; add a line such as `{example}`", class.name))
    })
}
