//! Prints rustdoc's types, bounds and generics as source that means the same outside their crate.

use anyhow::{Result, bail};
use rustdoc_types::{
    Abi, AssocItemConstraint, AssocItemConstraintKind, Crate, FunctionHeader, GenericArg, GenericArgs,
    GenericBound, GenericParamDef, GenericParamDefKind, Generics, Path, PreciseCapturingArg, Term,
    TraitBoundModifier, Type, WherePredicate,
};

use super::api::Api;

#[derive(Clone, Copy)]
pub(super) struct Printer<'a> {
    pub(super) api: &'a Api,
    pub(super) library: &'a Crate,
    /// What to print for `Self`.
    pub(super) self_type: &'a str,
    /// What to print for an elided lifetime.
    pub(super) elided: &'a str,
}

/// The generics of a generated item, gathered from those of a type or an `impl` block and of its member.
#[derive(Clone, Default)]
pub(super) struct Scope {
    /// As they are declared, with their bounds.
    pub(super) lifetimes: Vec<String>,
    /// The type and const parameters, likewise.
    pub(super) parameters: Vec<String>,
    pub(super) predicates: Vec<String>,
}

impl Scope {
    /// What follows the item's name.
    pub(super) fn declaration(&self) -> String {
        angled(&[&self.lifetimes[..], &self.parameters].concat())
    }

    pub(super) fn where_clause(&self) -> String {
        if self.predicates.is_empty() {
            String::new()
        } else {
            format!(" where {}", self.predicates.join(", "))
        }
    }
}

impl<'a> Printer<'a> {
    pub(super) fn new(api: &'a Api, library: &'a Crate) -> Self {
        Self { api, library, self_type: "Self", elided: "'_" }
    }

    pub(super) fn type_(self, type_: &Type) -> Result<String> {
        Ok(match type_ {
            Type::ResolvedPath(path) => self.path(path, Vec::new())?,
            Type::Generic(name) if name == "Self" => self.self_type.into(),
            Type::Primitive(name) if name == "never" => "!".into(),
            Type::Generic(name) | Type::Primitive(name) => name.clone(),
            Type::Tuple(members) if members.len() == 1 => format!("({},)", self.types(members)?),
            Type::Tuple(members) => format!("({})", self.types(members)?),
            Type::Slice(element) => format!("[{}]", self.type_(element)?),
            Type::Array { type_, len } => format!("[{}; {len}]", self.type_(type_)?),
            Type::ImplTrait(bounds) => format!("(impl {})", self.bounds(bounds)?),
            Type::DynTrait(object) => {
                let mut bounds = each(&object.traits, |bound| {
                    Ok(binder(&bound.generic_params) + &self.path(&bound.trait_, Vec::new())?)
                })?;
                bounds.extend(object.lifetime.clone());
                format!("(dyn {})", bounds.join(" + "))
            }
            Type::RawPointer { is_mutable, type_ } => {
                format!("*{} {}", if *is_mutable { "mut" } else { "const" }, self.type_(type_)?)
            }
            Type::BorrowedRef { lifetime, is_mutable, type_ } => {
                let lifetime = self.lifetime(lifetime.as_deref().unwrap_or("'_"));
                format!("&{lifetime} {}{}", if *is_mutable { "mut " } else { "" }, self.type_(type_)?)
            }
            Type::FunctionPointer(pointer) => {
                let inputs = pointer.sig.inputs.iter().map(|(_, type_)| type_);
                let signature = self.call(inputs, pointer.sig.output.as_ref())?;
                format!("{}{}fn{signature}", binder(&pointer.generic_params), qualifiers(&pointer.header)?)
            }
            Type::QualifiedPath { name, args, self_type, trait_ } => {
                let mut owner = self.type_(self_type)?;
                // The trait's path is empty where the source left it out, as in `T::Item`.
                if let Some(trait_) = trait_.as_ref().filter(|trait_| !trait_.path.is_empty()) {
                    owner = format!("<{owner} as {}>", self.path(trait_, Vec::new())?);
                }
                format!("{owner}::{name}{}", self.generic_args(args.as_deref(), Vec::new())?)
            }
            other => bail!("tests/compat/src/rust/syntax.rs cannot print {other:?}"),
        })
    }

    fn types<'t>(self, types: impl IntoIterator<Item = &'t Type>) -> Result<String> {
        Ok(each(types, |type_| self.type_(type_))?.join(", "))
    }

    fn lifetime(self, lifetime: &str) -> String {
        if lifetime == "'_" { self.elided } else { lifetime }.into()
    }

    /// The end of `Fn(A, B) -> C`, within which elided lifetimes have a meaning of their own.
    fn call<'t>(self, inputs: impl IntoIterator<Item = &'t Type>, output: Option<&Type>) -> Result<String> {
        let printer = Self { elided: "'_", ..self };
        Ok(format!("({}){}", printer.types(inputs)?, printer.output(output)?))
    }

    pub(super) fn output(self, output: Option<&Type>) -> Result<String> {
        output.map_or(Ok(String::new()), |type_| Ok(format!(" -> {}", self.type_(type_)?)))
    }

    /// A path and its arguments, followed by more `constraints`, such as `Item = u8`.
    pub(super) fn path(self, path: &Path, constraints: Vec<String>) -> Result<String> {
        Ok(self.api.public_path(self.library, path.id)?
            + &self.generic_args(path.args.as_deref(), constraints)?)
    }

    fn generic_args(self, args: Option<&GenericArgs>, constraints: Vec<String>) -> Result<String> {
        let arguments = match args {
            None => Vec::new(),
            Some(GenericArgs::AngleBracketed { args, constraints }) => {
                [each(args, |it| self.argument(it))?, each(constraints, |it| self.constraint(it))?].concat()
            }
            Some(GenericArgs::Parenthesized { inputs, output }) => return self.call(inputs, output.as_ref()),
            Some(other) => bail!("tests/compat/src/rust/syntax.rs cannot print {other:?}"),
        };
        Ok(angled(&[arguments, constraints].concat()))
    }

    fn argument(self, argument: &GenericArg) -> Result<String> {
        Ok(match argument {
            GenericArg::Lifetime(lifetime) => self.lifetime(lifetime),
            GenericArg::Type(type_) => self.type_(type_)?,
            GenericArg::Const(constant) => constant.expr.clone(),
            GenericArg::Infer => "_".into(),
        })
    }

    fn constraint(self, AssocItemConstraint { name, binding, .. }: &AssocItemConstraint) -> Result<String> {
        Ok(match binding {
            AssocItemConstraintKind::Equality(Term::Type(type_)) => {
                format!("{name} = {}", self.type_(type_)?)
            }
            AssocItemConstraintKind::Equality(Term::Constant(constant)) => {
                format!("{name} = {}", constant.expr)
            }
            AssocItemConstraintKind::Constraint(bounds) => format!("{name}: {}", self.bounds(bounds)?),
        })
    }

    pub(super) fn bounds(self, bounds: &[GenericBound]) -> Result<String> {
        let bound = |bound: &GenericBound| {
            Ok(match bound {
                GenericBound::TraitBound { trait_, generic_params, modifier } => {
                    let maybe = if *modifier == TraitBoundModifier::Maybe { "?" } else { "" };
                    format!("{}{maybe}{}", binder(generic_params), self.path(trait_, Vec::new())?)
                }
                GenericBound::Outlives(lifetime) => self.lifetime(lifetime),
                GenericBound::Use(captures) => {
                    let names = captures.iter().map(|capture| match capture {
                        PreciseCapturingArg::Lifetime(lifetime) => self.lifetime(lifetime),
                        PreciseCapturingArg::Param(name) => name.clone(),
                    });
                    format!("use<{}>", names.collect::<Vec<_>>().join(", "))
                }
            })
        };
        Ok(each(bounds, bound)?.join(" + "))
    }

    /// `outer` with `generics` added.
    pub(super) fn scope(self, outer: &Scope, generics: &Generics) -> Result<Scope> {
        let mut scope = outer.clone();
        for GenericParamDef { name, kind } in &generics.params {
            match kind {
                GenericParamDefKind::Lifetime { outlives } => {
                    scope.lifetimes.push(bounded(name, &outlives.join(" + ")));
                }
                // This stands for an `impl Trait` among the arguments, which is printed there.
                GenericParamDefKind::Type { is_synthetic: true, .. } => {}
                GenericParamDefKind::Type { bounds, .. } => {
                    scope.parameters.push(bounded(name, &self.bounds(bounds)?));
                }
                GenericParamDefKind::Const { type_, .. } => {
                    scope.parameters.push(format!("const {name}: {}", self.type_(type_)?));
                }
            }
        }
        for predicate in &generics.where_predicates {
            scope.predicates.push(match predicate {
                WherePredicate::BoundPredicate { type_, bounds, generic_params } => {
                    format!("{}{}: {}", binder(generic_params), self.type_(type_)?, self.bounds(bounds)?)
                }
                WherePredicate::LifetimePredicate { lifetime, outlives } => {
                    format!("{lifetime}: {}", outlives.join(" + "))
                }
                other => bail!("tests/compat/src/rust/syntax.rs cannot print {other:?}"),
            });
        }
        Ok(scope)
    }
}

/// An item's own parameters as its arguments: `<'a, T, N>`.
pub(super) fn arguments(generics: &Generics) -> String {
    angled(&generics.params.iter().map(|parameter| parameter.name.clone()).collect::<Vec<_>>())
}

/// A function's own parameters as the arguments of a call: `::<T, N>`.
pub(super) fn turbofish(generics: &Generics) -> String {
    use GenericParamDefKind::{Const, Type};
    let explicit = (generics.params.iter())
        .filter(|parameter| matches!(parameter.kind, Type { is_synthetic: false, .. } | Const { .. }));
    let names: Vec<_> = explicit.map(|parameter| parameter.name.clone()).collect();
    if names.is_empty() { String::new() } else { format!("::{}", angled(&names)) }
}

/// What precedes `fn`.
pub(super) fn qualifiers(header: &FunctionHeader) -> Result<String> {
    let abi = match &header.abi {
        Abi::Rust => "",
        Abi::C { unwind: false } => "extern \"C\" ",
        other => bail!("tests/compat/src/rust/syntax.rs cannot print {other:?}"),
    };
    let words = [(header.is_const, "const "), (header.is_async, "async "), (header.is_unsafe, "unsafe ")];
    Ok(words.into_iter().filter_map(|(is_set, word)| is_set.then_some(word)).chain([abi]).collect())
}

pub(super) fn each<T>(
    items: impl IntoIterator<Item = T>,
    print: impl FnMut(T) -> Result<String>,
) -> Result<Vec<String>> {
    items.into_iter().map(print).collect()
}

fn angled(list: &[String]) -> String {
    if list.is_empty() { String::new() } else { format!("<{}>", list.join(", ")) }
}

fn bounded(name: &str, bounds: &str) -> String {
    if bounds.is_empty() { name.into() } else { format!("{name}: {bounds}") }
}

/// `for<'a> `, or nothing.
fn binder(lifetimes: &[GenericParamDef]) -> String {
    let names: Vec<_> = lifetimes.iter().map(|lifetime| lifetime.name.clone()).collect();
    if names.is_empty() { String::new() } else { format!("for{} ", angled(&names)) }
}
