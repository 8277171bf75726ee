//! Generates a program that uses all that a released library offers, in each way that a dependent could.
//!
//! It imports each path, calls each function with its released signature, reads each field, builds each struct and
//! variant, matches each enum exhaustively, implements each trait, and requires each trait that a type had. Each use
//! is one line, so the compiler's message quotes the item that broke.

use anyhow::{Context, Result, bail};
use rustdoc_types::{
    Attribute, Enum, Function, Generics, Id, Impl, Item, ItemEnum, Struct, StructKind, Trait, Type,
    VariantKind,
};

use super::api::{Api, Export};
use super::syntax::{Printer, Scope, arguments, each, qualifiers, turbofish};

/// Traits that rustdoc lists, but on which a program for stable Rust cannot or should not depend.
const UNUSABLE_TRAITS: [&str; 4] = ["Drop", "Freeze", "StructuralPartialEq", "UnsafeUnpin"];
/// The name given to an elided lifetime, where the generated signature could not elide it.
const NAMED: &str = "'elided";

/// The source for one library.
pub(super) fn generate(api: &Api, name: &str) -> Result<String> {
    let mut program = Program(vec!["#![allow(warnings)]".into(), "fn main() {}".into()]);
    for export in api.exports(name)? {
        program.export(api, &export).with_context(|| format!("cannot generate uses of {}", export.path))?;
    }
    let library = api.library(name);
    let mut items: Vec<_> = library.index.values().collect();
    items.sort_by_key(|item| item.id);
    for item in items {
        if let ItemEnum::Impl(block) = &item.inner {
            let done = program.impl_block(Printer::new(api, library), block);
            done.with_context(|| format!("cannot generate uses of an `impl` for {:?}", block.for_))?;
        }
    }
    Ok(program.0.join("\n") + "\n")
}

/// Its lines.
struct Program(Vec<String>);

/// How a struct or a variant is written.
#[derive(Clone, Copy)]
enum Form {
    Unit,
    Tuple,
    Braced,
}

impl Program {
    /// Adds items in a namespace of their own.
    fn add(&mut self, items: &str) {
        self.0.push(format!("const _: () = {{ {items} }};"));
    }

    /// Adds a function. `signature` starts at its parenthesis.
    fn add_fn(&mut self, scope: &Scope, signature: &str, body: &str) {
        self.add(&format!("fn f{}{signature}{} {{ {body} }}", scope.declaration(), scope.where_clause()));
    }

    fn export(&mut self, api: &Api, Export { path, target }: &Export<'_>) -> Result<()> {
        self.add(&format!("use {path};"));
        let Some((owner, item)) = *target else { return Ok(()) };
        let printer = Printer::new(api, owner);
        match &item.inner {
            ItemEnum::Module(_) | ItemEnum::Macro(_) | ItemEnum::Variant(_) => Ok(()),
            ItemEnum::Function(function) => self.call(printer, &Scope::default(), path, function),
            ItemEnum::Constant { type_, .. } => {
                // rustdoc leaves a const argument as it was written, with names from the constant's module.
                let (module, _) = path.rsplit_once("::").context("a constant is in a module")?;
                let type_ = Printer { elided: "'static", ..printer }.type_(type_)?;
                self.add(&format!("use {module}::*; const _: {type_} = {path};"));
                Ok(())
            }
            ItemEnum::TypeAlias(alias) => {
                self.same_type(printer, path, &alias.generics, &printer.type_(&alias.type_)?)
            }
            ItemEnum::Struct(Struct { generics, .. }) | ItemEnum::Enum(Enum { generics, .. }) => {
                let original = api.public_path(owner, item.id)?;
                if original != *path {
                    return self.same_type(printer, path, generics, &(original + &arguments(generics)));
                }
                let self_type = &(original + &arguments(generics));
                self.data_type(
                    Printer { self_type, ..printer },
                    &printer.scope(&Scope::default(), generics)?,
                    path,
                    item,
                )
            }
            ItemEnum::Trait(trait_) => self.trait_(printer, path, trait_),
            other => bail!("tests/compat/src/rust/program.rs has no use for a {:?}", other.item_kind()),
        }
    }

    fn same_type(
        &mut self,
        printer: Printer<'_>,
        path: &str,
        generics: &Generics,
        other: &str,
    ) -> Result<()> {
        let signature = format!("(it: *mut {path}{}) -> *mut {other}", arguments(generics));
        self.add_fn(&printer.scope(&Scope::default(), generics)?, &signature, "it");
        Ok(())
    }

    fn constant(&mut self, printer: Printer<'_>, scope: &Scope, path: &str, type_: &Type) -> Result<()> {
        let type_ = Printer { elided: "'static", ..printer }.type_(type_)?;
        self.add_fn(scope, &format!("() -> {type_}"), &format!("const {{ {path} }}"));
        Ok(())
    }

    /// Calls `path` from a function that has the released signature.
    fn call(&mut self, printer: Printer<'_>, outer: &Scope, path: &str, function: &Function) -> Result<()> {
        let mut scope = printer.scope(outer, &function.generics)?;
        // A method's output borrows from `&self`, which is an ordinary argument here.
        let borrows_self = matches!(
            function.sig.inputs.first(),
            Some((name, Type::BorrowedRef { lifetime: None, .. })) if name == "self"
        );
        let from_self = if borrows_self {
            scope.lifetimes.push(NAMED.into());
            Printer { elided: NAMED, ..printer }
        } else {
            printer
        };
        let names: Vec<_> = (0..function.sig.inputs.len()).map(|index| format!("a{index}")).collect();
        let inputs = each(names.iter().zip(&function.sig.inputs), |(name, (original, type_))| {
            Ok(format!("{name}: {}", if original == "self" { from_self } else { printer }.type_(type_)?))
        })?;
        self.add(&format!(
            "{}fn f{}({}){}{} {{ {path}{}({}){} }}",
            qualifiers(&function.header)?,
            scope.declaration(),
            inputs.join(", "),
            from_self.output(function.sig.output.as_ref())?,
            scope.where_clause(),
            turbofish(&function.generics),
            names.join(", "),
            if function.header.is_async { ".await" } else { "" },
        ));
        Ok(())
    }

    fn data_type(&mut self, printer: Printer<'_>, scope: &Scope, path: &str, item: &Item) -> Result<()> {
        match &item.inner {
            ItemEnum::Struct(Struct { kind, .. }) => {
                let (form, ids, is_whole) = match kind {
                    StructKind::Unit => (Form::Unit, Vec::new(), true),
                    StructKind::Tuple(ids) => (Form::Tuple, public(ids), !ids.contains(&None)),
                    StructKind::Plain { fields, has_stripped_fields } => {
                        (Form::Braced, fields.clone(), !has_stripped_fields)
                    }
                };
                let fields = fields(printer, &ids)?;
                for (name, type_) in &fields {
                    let signature = format!("(it: &mut {}) -> *mut {type_}", printer.self_type);
                    self.add_fn(scope, &signature, &format!("&raw mut it.{name}"));
                }
                if is_whole && is_exhaustive(item) {
                    self.construct(printer, scope, path, form, &fields);
                }
            }
            ItemEnum::Enum(Enum { variants, has_stripped_variants, .. }) => {
                let variants: Vec<_> = variants.iter().map(|id| &printer.library.index[id]).collect();
                let paths = each(&variants, |variant| Ok(format!("{path}::{}", name(variant)?)))?;
                self.variants(printer, scope, &paths, &variants)?;
                let mut arms: Vec<_> = paths.iter().map(|path| format!("{path} {{ .. }} => (),")).collect();
                if *has_stripped_variants || !is_exhaustive(item) {
                    arms.push("_ => (),".into());
                }
                self.add_fn(
                    scope,
                    &format!("(it: {})", printer.self_type),
                    &format!("match it {{ {} }}", arms.join(" ")),
                );
            }
            other => bail!("a {:?} has no fields or variants", other.item_kind()),
        }
        Ok(())
    }

    fn variants(
        &mut self,
        printer: Printer<'_>,
        scope: &Scope,
        paths: &[String],
        items: &[&Item],
    ) -> Result<()> {
        let (mut discriminants, mut next) = (Vec::new(), 0);
        for (path, item) in paths.iter().zip(items) {
            let ItemEnum::Variant(variant) = &item.inner else { bail!("{path} is not a variant") };
            let (form, ids) = match &variant.kind {
                VariantKind::Plain => (Form::Unit, Vec::new()),
                VariantKind::Tuple(ids) => (Form::Tuple, public(ids)),
                VariantKind::Struct { fields, .. } => (Form::Braced, fields.clone()),
            };
            if is_exhaustive(item) {
                self.construct(printer, scope, path, form, &fields(printer, &ids)?);
            }
            let value: i128 = variant.discriminant.as_ref().map_or(Ok(next), |it| it.value.parse())?;
            discriminants
                .extend(matches!(form, Form::Unit).then(|| format!("assert!({path} as i128 == {value});")));
            next = value + 1;
        }
        // Only an enum without fields can be cast to its discriminant.
        if discriminants.len() == items.len() {
            discriminants.iter().for_each(|assertion| self.add(assertion));
        }
        Ok(())
    }

    fn construct(
        &mut self,
        printer: Printer<'_>,
        scope: &Scope,
        path: &str,
        form: Form,
        fields: &[(String, String)],
    ) {
        let list = |entry: fn(usize, &(String, String)) -> String| {
            fields.iter().enumerate().map(|(index, field)| entry(index, field)).collect::<Vec<_>>().join(", ")
        };
        let body = match form {
            Form::Unit => path.into(),
            Form::Tuple => format!("{path}({})", list(|index, _| format!("a{index}"))),
            Form::Braced => format!("{path} {{ {} }}", list(|index, (name, _)| format!("{name}: a{index}"))),
        };
        let inputs = list(|index, (_, type_)| format!("a{index}: {type_}"));
        self.add_fn(scope, &format!("({inputs}) -> {}", printer.self_type), &body);
    }

    /// Uses each member through any implementor, and implements the trait with its released members.
    fn trait_(&mut self, printer: Printer<'_>, path: &str, trait_: &Trait) -> Result<()> {
        let bound = format!("{path}{}", arguments(&trait_.generics));
        let as_user = Printer { self_type: "Implementor", ..printer };
        let mut scope = as_user.scope(&Scope::default(), &trait_.generics)?;
        let has_associated_types = trait_
            .items
            .iter()
            .any(|id| matches!(printer.library.index[id].inner, ItemEnum::AssocType { .. }));
        if trait_.is_dyn_compatible && !has_associated_types {
            self.add_fn(&scope, &format!("(_: &dyn {bound})"), "");
        }
        scope.parameters.push(format!("Implementor: {bound}"));

        let mut members = Vec::new();
        for item in trait_.items.iter().map(|id| &printer.library.index[id]) {
            let name = name(item)?;
            let path = format!("<Implementor as {bound}>::{name}");
            members.push(match &item.inner {
                ItemEnum::Function(function) => {
                    self.call(as_user, &scope, &path, function)?;
                    // A provided method is left out, so that the loss of its default shows.
                    if function.has_body { continue } else { method(printer, name, function)? }
                }
                ItemEnum::AssocConst { type_, value } => {
                    self.constant(as_user, &scope, &path, type_)?;
                    if value.is_some() {
                        continue;
                    } else {
                        format!("const {name}: {} = {path};", printer.type_(type_)?)
                    }
                }
                ItemEnum::AssocType { generics, .. } => {
                    let own = printer.scope(&Scope::default(), generics)?;
                    format!(
                        "type {name}{} = {path}{}{};",
                        own.declaration(),
                        arguments(generics),
                        own.where_clause()
                    )
                }
                other => bail!("a {:?} is not a member of a trait", other.item_kind()),
            });
        }
        if !trait_.bounds.is_empty() {
            let supertraits = as_user.bounds(&trait_.bounds)?;
            self.add_fn(&scope, &format!("(it: Implementor) -> impl {supertraits}"), "it");
            scope.predicates.push(format!("Self: {}", printer.bounds(&trait_.bounds)?));
        }
        self.add(&format!(
            "struct Own<T>(T); {}impl{} {bound} for Own<Implementor>{} {{ {} }}",
            if trait_.is_unsafe { "unsafe " } else { "" },
            scope.declaration(),
            scope.where_clause(),
            members.join(" "),
        ));
        Ok(())
    }

    fn impl_block(&mut self, printer: Printer<'_>, block: &Impl) -> Result<()> {
        let is_unusable = |path: &str| UNUSABLE_TRAITS.contains(&path);
        if block.is_negative
            || block.blanket_impl.is_some()
            || block.trait_.as_ref().is_some_and(|it| is_unusable(&it.path))
        {
            return Ok(());
        }
        // A method's own elided lifetimes differ from those in the block's head.
        let head = Printer { elided: "'head", ..printer };
        let self_type = &head.type_(&block.for_)?;
        let (head, printer) = (Printer { self_type, ..head }, Printer { self_type, ..printer });
        let scope = match head
            .scope(&Scope { lifetimes: vec![head.elided.into()], ..Scope::default() }, &block.generics)
        {
            // An auto trait of a generic type may depend on private types. No program can state that condition.
            Err(_) if block.is_synthetic => return Ok(()),
            scope => scope?,
        };

        let mut associated_types = Vec::new();
        for item in block.items.iter().map(|id| &printer.library.index[id]) {
            let path = format!("<{self_type}>::{}", name(item)?);
            match (&block.trait_, &item.inner) {
                (None, ItemEnum::Function(function)) => self.call(printer, &scope, &path, function)?,
                (None, ItemEnum::AssocConst { type_, .. }) => self.constant(printer, &scope, &path, type_)?,
                (_, ItemEnum::AssocType { type_: Some(type_), .. }) => {
                    associated_types.push(format!("{} = {}", name(item)?, head.type_(type_)?));
                }
                // The trait fixes the signatures of its other members.
                _ => {}
            }
        }
        if let Some(trait_) = &block.trait_ {
            self.add_fn(
                &scope,
                &format!("(it: {self_type}) -> impl {}", head.path(trait_, associated_types)?),
                "it",
            );
        }
        Ok(())
    }
}

/// An implementation of a trait's required method.
fn method(printer: Printer<'_>, name: &str, function: &Function) -> Result<String> {
    let scope = printer.scope(&Scope::default(), &function.generics)?;
    let inputs = each(&function.sig.inputs, |(name, type_)| {
        Ok(format!("{}: {}", if name == "self" { "self" } else { "_" }, printer.type_(type_)?))
    })?;
    Ok(format!(
        "{}fn {name}{}({}){}{} {{ loop {{}} }}",
        qualifiers(&function.header)?,
        scope.declaration(),
        inputs.join(", "),
        printer.output(function.sig.output.as_ref())?,
        scope.where_clause(),
    ))
}

/// The name and the type of each field.
fn fields(printer: Printer<'_>, ids: &[Id]) -> Result<Vec<(String, String)>> {
    let field = |item: &Item| match &item.inner {
        ItemEnum::StructField(type_) => Ok((name(item)?.into(), printer.type_(type_)?)),
        other => bail!("a {:?} is not a field", other.item_kind()),
    };
    ids.iter().map(|id| field(&printer.library.index[id])).collect()
}

/// A tuple's public fields.
fn public(fields: &[Option<Id>]) -> Vec<Id> {
    fields.iter().flatten().copied().collect()
}

fn is_exhaustive(item: &Item) -> bool {
    !item.attrs.contains(&Attribute::NonExhaustive)
}

fn name(item: &Item) -> Result<&str> {
    item.name.as_deref().with_context(|| format!("{:?} has no name", item.id))
}
