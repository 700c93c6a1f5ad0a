cc = meson.get_compiler('c')
openmp = dependency('openmp', language: 'c', required: get_option('openmp'))
libm = cc.find_library('m', required: false)

# Module name: source file, and its C flags. USE_FLOAT32 makes `real` a float.
families = {
  'exact': ['mixture/e_step/exact.pyx', []],
  'exact_float32': ['mixture/e_step/exact.pyx', ['-DUSE_FLOAT32']],
  'adapted': ['mixture/e_step/adapted.pyx', []],
  'uncertain': ['mixture/e_step/uncertain.pyx', []],
  'elementwise': ['mixture/e_step/elementwise.pyx', []],
  'validate': ['mixture/validate.pyx', []],
  'm_step': ['mixture/m_step.pyx', []],
  'kmeans': ['mixture/kmeans.pyx', []],
  'cholesky': ['linalg/cholesky.pyx', []],
  # Without fused multiply-adds, distances are bit-identical on every CPU. The last two flags
  # keep GCC from spilling the filter's registers and from stalling the partition's loads.
  'neighbors': [
    'neighbors/neighbors.pyx',
    cc.get_supported_arguments(
      '-ffp-contract=off',
      '-fno-strict-aliasing',
      '-fno-inline-functions-called-once',
      '-fno-tree-slp-vectorize',
    ),
  ],
}

# GCC's parameters let it fully unroll the fixed-size kernels and keep their blocks in registers.
tuning = cc.get_supported_arguments(
  '-ffp-contract=fast',
  '-fno-math-errno',
  '-Wno-psabi',
  '-Wno-unused-function',
)
if cc.get_id() == 'gcc'
  tuning += cc.get_supported_arguments(
    '-fno-inline-functions-called-once',
    '-fno-tree-loop-distribute-patterns',
    '--param=avoid-fma-max-bits=0',
    '--param=ira-max-loops-num=1000',
    '--param=max-completely-peeled-insns=1000',
  )
endif

directives = [
  '-Xlanguage_level=3,binding=False,cdivision=True,initializedcheck=False,wraparound=False',
  '-Xboundscheck=@0@'.format(get_option('boundscheck').to_string('True', 'False')),
  '--shared=mmcore._kernels._cyutility',
  '--include-dir=' + meson.current_source_dir(),
]
common = {
  'dependencies': [openmp, libm],
  'include_directories': include_directories('common'),
  'install': true,
  'subdir': 'mmcore/_kernels',
}

# Cython's memoryview code, compiled once for all modules.
utility = custom_target(
  output: '_cyutility.c',
  command: [meson.get_compiler('cython').cmd_array(), '-3', '--generate-shared=@OUTPUT@'],
)
py.extension_module('_cyutility', utility, kwargs: common)
py.extension_module(
  'runtime',
  'common/runtime.pyx',
  cython_args: directives + ['--module-name=mmcore._kernels.runtime'],
  kwargs: common,
)

foreach target : get_option('targets')
  march = target == 'baseline' ? [] : ['-march=' + target]
  if target != 'baseline' and (
    host_machine.cpu_family() != 'x86_64'
    or cc.get_argument_syntax() != 'gcc'
    or not cc.has_argument(march[0])
  )
    continue
  endif
  foreach family, definition : families
    name = family + '_' + target.underscorify()
    py.extension_module(
      name,
      definition[0],
      c_args: march + tuning + definition[1],
      cython_args: directives + ['--module-name=mmcore._kernels.' + name],
      kwargs: common,
    )
  endforeach
endforeach
